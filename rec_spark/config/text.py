"""A text classifier's config."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rec_spark.config.columns import RequiredColumn
from rec_spark.config.root import ONLY_MODEL, LabelledConfig, Variant
from rec_spark.config.section import Section, as_list
from rec_spark.config.train import DenseTrain
from rec_spark.metrics.definitions import CLASS_METRICS, Metric


class TextFeatures(Section):
    """A text classifier's input."""

    text: Annotated[tuple[str, ...], BeforeValidator(as_list), Field(min_length=1, max_length=2)]
    """The column of text, or two for a pair of texts."""


class TextOptions(Section):
    """`text_classifier`: a Hugging Face sequence classifier."""

    type: Literal["text_classifier"]
    """The only one."""
    pretrained: str
    """A model's name on the Hugging Face Hub, or a folder. Its weights must be safetensors."""
    revision: str | None = None
    """A branch, tag or commit of that model."""
    max_length: Annotated[int, Field(ge=8)] = 256
    """A text is cut after this many tokens, or at the model's own limit."""


class TextTrain(DenseTrain):
    """The usual recipe for fine-tuning."""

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

    features: TextFeatures
    model: TextOptions
    train: TextTrain = TextTrain()

    @model_validator(mode="after")
    def _has_classes(self) -> Self:
        if not self.label.column or self.label.column in self.features.text:
            raise ValueError("label.column must name the column with each text's class")
        if extra := self.label.model_fields_set - {"column", "weight"}:
            raise ValueError(f"label.{min(extra)} is only for recommenders")
        return self

    @property
    def validation_metrics(self) -> tuple[Metric, ...]:
        return CLASS_METRICS

    def required_columns(self, columns: list[str] | None = None, *, main: bool = True) -> list[RequiredColumn]:
        return self.required_target_columns("key", main=main) + [
            RequiredColumn(name, "text", "features.text") for name in self.features.text
        ]

    def preparation(self) -> object:
        return self.label, self.split, self.features, self.model

    def variants(self) -> dict[str, Variant]:
        return {ONLY_MODEL: Variant(self.model.model_dump(mode="json"), self.train)}
