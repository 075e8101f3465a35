"""The `train` section: the schedule, the optimizers, and where the ranks run."""

from typing import Annotated, Any, ClassVar, Literal, Self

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

from rec_spark.config.section import Section, as_list
from rec_spark.records import added

Sharding = Literal["auto", "table_wise", "column_wise", "row_wise", "host_memory"]
ExportType = Literal["float32", "float16", "int8"]

_FUSED = "FBGEMM's fused optimizer updates the tables during the backward pass"


class CallbackOptions(Section):
    """A Lightning callback, written as for Lightning's own command line. An import path alone is also accepted."""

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
    """How the model is trained."""

    # These say where and how the work is done, so a killed run resumes even if they have changed.
    PLACEMENT: ClassVar[set[str]] = {"processes", "on_driver", "accelerator", "reader", "sharding", "checkpoint_every"}
    DEFAULT_EPOCHS: ClassVar[int] = 20

    epochs: PositiveInt | None = None
    """The most passes over the training rows. By default 20, or no limit where `max_steps` is given."""
    max_steps: PositiveInt | None = None
    """The most steps."""
    batch_size: PositiveInt = 1024
    """Rows per step in one process; the global batch is this times `processes`. With `label.group`, a batch holds
    as many whole lists as have this many rows on average."""
    optimizer: Literal["adam", "adamw", "adagrad", "sgd"] = "adam"
    """The optimizer of the dense layers."""
    learning_rate: PositiveFloat = 0.001
    """The learning rate of the dense layers."""
    embedding_optimizer: Literal["rowwise_adagrad", "adagrad", "sgd"] = "rowwise_adagrad"
    """The fused optimizer of the tables. Row-wise Adagrad keeps one number a row, and Adagrad a second table."""
    embedding_learning_rate: PositiveFloat = 0.1
    """The learning rate of the embedding tables. Each built-in model has [its own default](#each-models-defaults)."""
    embedding_epsilon: PositiveFloat = 0.1
    """Added to Adagrad's divisor, in units of one row's gradient. A larger one lets rare ids move less."""
    id_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """The share of ids that training treats as unknown, so that the unknown row is learned."""
    warmup_steps: NonNegativeInt | Annotated[float, Field(gt=0, lt=1)] = 0
    """Both learning rates rise from zero over this many steps, or over this share of all the steps."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """How both learning rates fall to zero, from the end of the warm-up to the last step."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the dense layers. `auto` is bfloat16 where the hardware has it. Tables train in float32."""
    seed: NonNegativeInt = 0
    """Seeds the weights, the order of rows and dropout."""
    eval_every: PositiveInt | None = None
    """Steps between validations. By default one at the end of each epoch."""
    checkpoint_every: PositiveInt = 10_000
    """Steps between checkpoints, besides the one at each validation."""
    monitor: str | None = None
    """The validation metric that picks the best checkpoint. By default `log_loss`, or `ndcg_at_10` for lists."""
    patience: PositiveInt | None = 3
    """Stop after this many validations in a row with no improvement; `null` never stops early."""
    keep: PositiveInt = 1
    """How many of the best checkpoints to keep, besides the last."""
    export: ExportType = "float32"
    """How the exported tables are stored. Changing only this exports again, and does not train again."""
    init_from: str | None = None
    """Continue from a registered model: an alias such as `champion`, or an MLflow URI. Until there is one with the
    alias, training starts cold."""
    callbacks: Annotated[tuple[CallbackOptions, ...], BeforeValidator(as_list)] = added((), in_format=2)
    """Lightning callbacks to run on every rank, besides the built-in ones."""
    processes: PositiveInt | None = None
    """The number of ranks. By default one for each GPU, or one."""
    on_driver: bool | None = None
    """Run the ranks on the driver, and not on executors. By default only where Spark is local."""
    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` takes GPUs where there are any."""
    reader: Literal["auto", "petastorm", "arrow"] = "auto"
    """`auto` is Petastorm where it is installed. Both give the same batches."""
    sharding: Sharding | dict[str, Sharding] = "auto"
    """How all tables, or each named feature's, are placed. `row_wise` and `host_memory` need CUDA."""

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if "accumul" in key:
            return f"{_FUSED}, so gradients cannot be accumulated. Raise `batch_size` in place of {key!r}"
        if "clip" in key:
            return f"{_FUSED}, so gradients cannot be clipped. Use `warmup_steps` in place of {key!r}"
        return super().explain_unknown(key)

    @field_validator("precision", mode="before")
    @classmethod
    def _no_loss_scaling(cls, precision: Any) -> Any:
        if str(precision) in ("float16", "fp16", "16", "16-mixed"):
            raise ValueError(f"float16 needs loss scaling, but {_FUSED}, before it could be undone. Use bfloat16")
        return precision

    @field_validator("embedding_optimizer", mode="before")
    @classmethod
    def _no_fused_adam(cls, optimizer: Any) -> Any:
        if optimizer in ("adam", "adamw"):
            raise ValueError("FBGEMM has no fused Adam on the CPU. Use rowwise_adagrad, adagrad or sgd")
        return optimizer

    def with_default_epochs(self) -> Self:
        """These settings, with the default number of epochs where nothing else ends the run."""
        return self if self.epochs or self.max_steps else self.model_copy(update={"epochs": self.DEFAULT_EPOCHS})

    def sharding_of(self, feature: str) -> Sharding:
        return self.sharding.get(feature, "auto") if isinstance(self.sharding, dict) else self.sharding

    def table_bytes(self, rows: int, width: int) -> int:
        """The memory of a table in training, with its optimizer's state."""
        return 4 * rows * (width + {"rowwise_adagrad": 1, "adagrad": width, "sgd": 0}[self.embedding_optimizer])


class DenseTrain(Train):
    """The `train` section of a model that has no embedding tables."""

    TABLE_KEYS: ClassVar[tuple[str, ...]] = (
        *("embedding_optimizer", "embedding_learning_rate", "embedding_epsilon"),
        *("id_dropout", "sharding", "export", "init_from"),
    )

    @model_validator(mode="after")
    def _no_table_keys(self) -> Self:
        if given := [key for key in self.TABLE_KEYS if key in self.model_fields_set]:
            raise ValueError(f"`{given[0]}` is only for recommenders")
        return self
