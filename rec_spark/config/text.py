"""A text classifier's config."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from typing_extensions import Self

from rec_spark.config.columns import RequiredColumn
from rec_spark.config.data import Label
from rec_spark.config.root import ONLY_MODEL, LabelledConfig, Variant
from rec_spark.config.section import FROM_THE_DATA, Section, as_list
from rec_spark.config.train import DenseTrain
from rec_spark.metrics.definitions import CLASS_METRICS, CORRELATION_METRICS, MULTILABEL_METRICS, Metric

TextTaskName = Literal["multiclass", "multilabel", "regression"]
_METRICS = {"multiclass": CLASS_METRICS, "multilabel": MULTILABEL_METRICS, "regression": CORRELATION_METRICS}


class TextLabel(Label):
    """A text classifier's `label` takes `column`, `weight` and this key."""

    task: Annotated[TextTaskName | None, FROM_THE_DATA] = None  # type: ignore[assignment]
    """What a cell holds: one class (`multiclass`), a list of classes (`multilabel`) or a number (`regression`)."""


class TextFeatures(Section):
    """This section names a text classifier's input."""

    text: Annotated[tuple[str, ...], BeforeValidator(as_list), Field(min_length=1, max_length=2)]
    """The column that holds the text, or a list of two columns to classify pairs of texts."""


class TextOptions(Section):
    """A text classifier fine-tunes a Hugging Face model for sequence classification."""

    type: Literal["text_classifier"]
    """The type of model, which must be `text_classifier`."""
    pretrained: str
    """The pretrained model: its name on the Hugging Face Hub, or a folder. Its weights must be safetensors."""
    revision: str | None = None
    """The branch, tag or commit of the pretrained model."""
    max_length: Annotated[int, Field(ge=8)] = 256
    """The maximum number of tokens. A text is truncated to this length, or to the model's own limit if that is
    lower."""


class TextTrain(DenseTrain):
    """A text classifier's `train` section, whose defaults are the usual recipe for fine-tuning."""

    DEFAULT_EPOCHS = 3

    batch_size: PositiveInt = 32
    optimizer: Literal["adam", "adamw", "adagrad", "sgd"] = "adamw"
    learning_rate: PositiveFloat = 3e-5
    warmup_steps: NonNegativeInt | Annotated[float, Field(gt=0, lt=1)] = 0.1
    decay: Literal["none", "linear", "cosine"] = "linear"


class TextConfig(LabelledConfig):
    """A pipeline that fine-tunes a text classifier."""

    FAMILY = "text_classifier"
    FAMILY_NAME = "A text classifier"

    label: TextLabel = TextLabel()
    features: TextFeatures
    model: TextOptions
    train: TextTrain = TextTrain()

    @model_validator(mode="after")
    def _check_label(self) -> Self:
        if not self.label.column or self.label.column in self.features.text:
            raise ValueError("label.column must name the column with each text's classes or score")
        if other_keys := self.label.model_fields_set - {"column", "weight", "task"}:
            raise ValueError(f"label.{min(other_keys)} is only for recommenders")
        return self

    @property
    def validation_metrics(self) -> tuple[Metric, ...]:
        """With no `label.task`, these are the metrics of every task, until `prepare` has found which it is."""
        every_metric = dict.fromkeys(metric for metrics in _METRICS.values() for metric in metrics)
        return _METRICS[self.label.task] if self.label.task else tuple(every_metric)

    def required_columns(self, columns: list[str] | None = None, *, main: bool = True) -> list[RequiredColumn]:
        text_columns = [RequiredColumn(name, "text", "features.text") for name in self.features.text]
        # A cell of classes may be empty or an array, so `prepare` judges it.
        is_number = self.label.task == "regression"
        return self.required_target_columns("label" if is_number else "ids", main=main) + text_columns

    def preparation(self) -> object:
        return self.label, self.split, self.features, self.model

    def variants(self) -> dict[str, Variant]:
        return {ONLY_MODEL: Variant(self.model.model_dump(mode="json"), self.train)}
