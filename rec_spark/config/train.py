"""The `train` section: the schedule, the optimizers, and where the ranks run."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from rec_spark.config.data import Duration
from rec_spark.config.section import FROM_THE_DATA, AdjustedToData, DefaultRule, Section, as_list

Sharding = Literal["auto", "table_wise", "column_wise", "row_wise", "host_memory"]
ExportType = Literal["float32", "float16", "int8"]

_FLOAT32_BYTES = 4
_FUSED = "FBGEMM's fused optimizer updates the tables during the backward pass"


class CallbackOptions(Section):
    """A Lightning callback is written as for Lightning's own command line, or as an import path alone."""

    class_path: str
    """The import path of a subclass of `lightning.pytorch.Callback`."""
    init_args: dict[str, JsonValue] = {}
    """The keyword arguments of its constructor."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, settings: Any) -> Any:
        return {"class_path": settings} if isinstance(settings, str) else settings

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        return f"there is no key {key!r}. Write a callback as {{class_path: module.Class, init_args: {{name: value}}}}"


class Train(Section):
    """This section says how the model is trained."""

    # These keys only say where and how the work is done, so a killed run resumes even if they have changed.
    PLACEMENT: ClassVar[set[str]] = {
        "processes",
        "on_driver",
        "accelerator",
        "reader",
        "sharding",
        "overlap",
        "checkpoint_every",
    }
    DEFAULT_EPOCHS: ClassVar[int] = 20

    epochs: Annotated[PositiveInt | None, AdjustedToData()] = None
    """The maximum number of passes over the training rows. If `max_steps` is set, the default is no limit."""
    max_steps: PositiveInt | None = None
    """The maximum number of training steps."""
    batch_size: Annotated[PositiveInt, FROM_THE_DATA] = 1024
    """The number of rows per step in one process. The global batch is this times `processes`. With `label.group`, a
    batch holds whole lists, enough to reach this many rows on average. For a forecaster, it is a number of series.
    For a recommender, the default [follows from the data](training.md#defaults-that-follow-from-the-data)."""
    optimizer: Literal["adam", "adamw", "adagrad", "sgd"] = "adam"
    """The optimizer of the dense layers."""
    learning_rate: PositiveFloat = 0.001
    """The learning rate of the dense layers."""
    embedding_optimizer: Literal["rowwise_adagrad", "adagrad", "sgd"] = "rowwise_adagrad"
    """The fused optimizer of the embedding tables. Row-wise Adagrad keeps one number of state for each row, while
    Adagrad keeps as much state as the table itself."""
    embedding_learning_rate: Annotated[PositiveFloat, AdjustedToData()] = 0.1
    """The learning rate of the embedding tables."""
    embedding_epsilon: PositiveFloat = 0.1
    """The epsilon that is added to Adagrad's denominator, in units of one training row's gradient. A larger value makes
    the embeddings of rare ids move less."""
    id_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """The fraction of ids that training replaces with the unknown id, so that its embedding is learned."""
    item_dropout: Annotated[
        float, Field(ge=0, lt=1), DefaultRule("`0.5` if the candidate has a text or a vector, else `0`")
    ] = 0.0
    """For a retriever, the fraction of the rows in which the item's id is hidden, so that its other features learn to
    place a new item."""
    warmup_steps: NonNegativeInt | Annotated[float, Field(gt=0, lt=1)] = 0
    """The length of the warm-up, in which both learning rates rise from zero. It is a number of steps or, if below 1, a
    fraction of all the steps."""
    decay: Annotated[Literal["none", "linear", "cosine"], AdjustedToData()] = "none"
    """The schedule by which both learning rates decay to zero, from the end of the warm-up to the last step."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of the dense layers. `auto` is bfloat16 if the hardware supports it, except for lists on a CPU,
    which are faster in float32. Embedding tables always train in float32."""
    seed: NonNegativeInt = 0
    """The random seed for the initial weights, the order of the rows and dropout."""
    eval_every: Annotated[PositiveInt | Annotated[float, Field(gt=0, lt=1)] | None, AdjustedToData()] = None
    """The number of steps between validations, or below 1 that share of an epoch. If it is `null`, validation runs at
    the end of each epoch."""
    checkpoint_every: PositiveInt = 10_000
    """The number of steps between checkpoints. A checkpoint is also written at each validation."""
    monitor: str | None = None
    """The validation metric that picks the best checkpoint. A recommender with `label.group` uses `ndcg_at_10` by
    default."""
    patience: Annotated[PositiveInt | None, AdjustedToData()] = 3
    """Stop early after this many consecutive validations with no gain beyond their noise. `null` turns early stopping
    off. If neither this nor `min_steps` is set, a recommender [waits out a plateau](training.md#stopping)."""
    min_steps: NonNegativeInt = 0
    """`patience` ends no run before this many steps."""
    refit: Annotated[bool, DefaultRule("`true` if split by time, or for `auto` if it is cheap")] = False
    """Once the model has been chosen and measured, train it again on the held-out rows too, and register that, so
    that the served model has seen the newest rows. It is off by default if `data.validation` and `data.test` are both
    set."""
    budget: Duration | None = None
    """For `model.type: auto`, a time such as `10m`. After it, no other member is started, the network stops at its next
    validation, and `auto` blends what it has."""
    keep: PositiveInt = 1
    """The number of best checkpoints to keep, in addition to the last checkpoint."""
    export: ExportType = "float32"
    """The data type of the exported embedding tables. If only this key changes, the model is exported again without
    being trained again."""
    init_from: str | None = None
    """The registered model to warm start from: an alias such as `champion`, or an MLflow URI. If no version has the
    alias yet, training starts from scratch."""
    callbacks: Annotated[tuple[CallbackOptions, ...], BeforeValidator(as_list)] = ()
    """A list of Lightning callbacks to run on every rank, in addition to the built-in ones."""
    processes: Annotated[PositiveInt | None, DefaultRule("one for each GPU, or `1`")] = None
    """The number of training processes, or ranks."""
    on_driver: bool | None = None
    """Whether to run the ranks on the driver instead of on executors. By default they run on the driver if Spark is
    local, and on Databricks's serverless compute and in its standard access mode."""
    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    """The kind of device to train on. `auto` uses GPUs if there are any."""
    reader: Literal["auto", "petastorm", "arrow"] = "auto"
    """The library that reads the training data. `auto` is Petastorm if it is installed, and otherwise Arrow. Both give
    the same batches."""
    sharding: Sharding | dict[str, Sharding] = "auto"
    """How the embedding tables are sharded across the ranks. Give one value for all the tables, or a mapping from
    feature names to values. `row_wise` and `host_memory` need CUDA."""
    overlap: bool = True
    """On GPUs, whether TorchRec's pipeline copies and exchanges the next batches on other CUDA streams during a step.
    With `false`, all the work is on one stream, which is slower and gives the same weights."""

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if "accumul" in key:
            return f"{_FUSED}, so gradients cannot be accumulated. Raise `batch_size` in place of {key!r}"
        if "clip" in key:
            return f"{_FUSED}, so gradients cannot be clipped. Use `warmup_steps` in place of {key!r}"
        return super().explain_unknown(key)

    @field_validator("precision", mode="before")
    @classmethod
    def _refuse_float16(cls, precision: Any) -> Any:
        if str(precision) in ("float16", "fp16", "16", "16-mixed"):
            raise ValueError(f"float16 needs loss scaling, but {_FUSED}, before it could be undone. Use bfloat16")
        return precision

    @field_validator("embedding_optimizer", mode="before")
    @classmethod
    def _refuse_fused_adam(cls, optimizer: Any) -> Any:
        if optimizer in ("adam", "adamw"):
            raise ValueError("FBGEMM has no fused Adam on the CPU. Use rowwise_adagrad, adagrad or sgd")
        return optimizer

    def with_default_epochs(self) -> Self:
        """Return these settings, with the default number of epochs if neither `epochs` nor `max_steps` is set."""
        if self.epochs or self.max_steps:
            return self
        return self.model_copy(update={"epochs": self.DEFAULT_EPOCHS})

    def sharding_of(self, feature: str) -> Sharding:
        return self.sharding.get(feature, "auto") if isinstance(self.sharding, dict) else self.sharding

    def table_bytes(self, rows: int, width: int) -> int:
        """Return the memory that an embedding table needs in training, including its optimizer's state."""
        state_width = {"rowwise_adagrad": 1, "adagrad": width, "sgd": 0}[self.embedding_optimizer]
        return _FLOAT32_BYTES * rows * (width + state_width)


class DenseTrain(Train):
    """The `train` section of a model that has no embedding tables."""

    TABLE_KEYS: ClassVar[tuple[str, ...]] = (
        "embedding_optimizer",
        "embedding_learning_rate",
        "embedding_epsilon",
        "id_dropout",
        "item_dropout",
        "sharding",
        "overlap",
        "export",
        "init_from",
    )

    @model_validator(mode="after")
    def _refuse_table_keys(self) -> Self:
        for key in self.TABLE_KEYS:
            if key in self.model_fields_set:
                raise ValueError(f"`{key}` is only for recommenders")
        return self
