"""A forecaster's config."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator
from typing_extensions import Self

from rec_spark.config.columns import RequiredColumn
from rec_spark.config.root import Config, Variant
from rec_spark.config.section import FROM_THE_DATA, DefaultRule, Section, as_list
from rec_spark.config.series import BASELINES, DEFAULT_ID, ONLY_SERIES, Series
from rec_spark.config.train import DenseTrain
from rec_spark.metrics.definitions import Metric

_NOT_OF_NETWORK = {"train", "members", "pretrained"}
MemberName = Literal["seasonal_naive", "seasonal_quantiles", "chronos", "nhits", "lstm"]


class ForecasterOptions(Section):
    """A forecaster is one of neuralforecast's networks, a method that needs no training, or a blend of those."""

    NETWORKS: ClassVar[tuple[str, ...]] = ("nhits", "lstm")

    type: Literal["auto"] | MemberName
    """`auto`, or a network, `nhits` or `lstm`, or else `chronos`, `seasonal_naive` or `seasonal_quantiles`."""
    members: Annotated[tuple[MemberName, ...], BeforeValidator(as_list), DefaultRule("all but `lstm`")] = ()
    """The methods that `auto` tries, with one network at most. The other keys here are that network's."""
    pretrained: str = "amazon/chronos-2"
    """For `chronos`, a model on the Hugging Face Hub or a local folder."""
    input_size: Annotated[PositiveInt | None, FROM_THE_DATA] = None
    """The number of past time steps that the model sees. The default [follows from the horizon, the season and the
    series' lengths](forecasting.md#defaults)."""
    width: Annotated[PositiveInt | None, FROM_THE_DATA] = None
    """The width of the hidden layers. The default [follows from the network and the data](forecasting.md#defaults)."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The dropout rate in training."""
    windows: Annotated[PositiveInt, DefaultRule("`256`, or `128` for `lstm`")] = 256
    """The number of windows that each process samples from its batch of series in a training step."""
    log: bool = True
    """Whether to put the target on a scale that is logarithmic for large values, so that relative errors count rather
    than absolute ones."""
    loss: Literal["mase", "mae", "mse"] = "mase"
    """The training loss, computed on values that are scaled within each window. `mase` gives more weight to a window
    whose past is more regular. With `series.quantiles`, `mase` and `mae` use the quantile loss."""
    options: dict[str, Any] = {}
    """Further keyword arguments for neuralforecast's class, such as `n_pool_kernel_size`."""
    train: dict[str, Any] = {}
    """Keys of the `train` section to override for this model."""

    @model_validator(mode="after")
    def _check_members(self) -> Self:
        if (self.members and self.type != "auto") or set(self.NETWORKS) <= set(self.members):
            raise ValueError("`members` is for `type: auto`, and takes one network at most")
        return self

    @property
    def network(self) -> str:
        return "lstm" if "lstm" in (self.type, *self.members) else "nhits"

    @property
    def named_members(self) -> tuple[str, ...]:
        return self.members if self.type == "auto" else (self.type,)

    def sized_for(self, series: Series) -> Self:
        """Return these options with the fixed defaults, which `forecasting.defaults` replaces once it has the data."""
        horizons, width = {"nhits": (7, 512), "lstm": (2, 128)}[self.network]
        input_size = max(horizons * series.horizon, 2 * series.season)
        sizes = {"input_size": self.input_size or input_size, "width": self.width or width}
        return self.model_construct(set(self.model_fields_set), **(dict(self) | sizes))


class ForecastTrain(DenseTrain):
    """A forecaster's `train` section, in which `batch_size` counts whole series."""

    max_steps: Annotated[PositiveInt | None, FROM_THE_DATA] = 3000
    batch_size: PositiveInt = 64
    learning_rate: Annotated[PositiveFloat, DefaultRule("`0.001`, or `0.003` for `lstm`")] = 0.001
    decay: Literal["none", "linear", "cosine"] = "cosine"
    eval_every: PositiveInt | None = 250
    patience: PositiveInt | None = None
    refit: bool = True


class ForecastConfig(Config):
    """A pipeline that trains one forecaster, or compares several."""

    FAMILY = "forecaster"
    FAMILY_NAME = "A forecaster"

    series: Series
    model: ForecasterOptions | None = None
    models: dict[str, ForecasterOptions] = {}
    """Several named models to compare, instead of `model`. The output has a column for each."""
    train: ForecastTrain = ForecastTrain()

    @model_validator(mode="after")
    def _resolve_sizes(self) -> Self:
        if self.model:
            self._resolve("model", self.model.sized_for(self.series))
        self._resolve("models", {name: model.sized_for(self.series) for name, model in self.models.items()})
        return self

    @model_validator(mode="after")
    def _check_sections_agree(self) -> Self:
        if bool(self.model) == bool(self.models):
            raise ValueError("give either `model` or `models`")
        if any(model.type not in model.NETWORKS for model in self.models.values()):
            raise ValueError("`models` compares networks. To compare other methods too, set `model.type: auto`")
        if self.train.budget and not (self.model and self.model.type == "auto"):
            raise ValueError("train.budget is for `model.type: auto`")
        columns = [self.series.id, self.series.time, "forecast", *self.series.quantile_columns, "model_version"]
        reserved = {name.lower() for name in (*columns, "model", *BASELINES)}
        for name in self.models:
            if name.lower() in reserved or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
                raise ValueError(f"models has the name {name!r}, which cannot name a column of the output")
        if self.data.validation or self.data.test or self.data.time:
            raise ValueError("a forecaster takes these from series.validation, series.test and series.time")
        if (self.data.window or self.data.as_of) and not self.series.has_dates:
            raise ValueError("data.window and --as-of need times that are dates")
        if len(self.models) > 1 and not self.series.held_out["validation"]:
            raise ValueError("choosing among `models` needs series.validation")
        losses = [model.loss for model in (self.model, *self.models.values()) if model]
        if self.series.quantiles and "mse" in losses:
            raise ValueError("the loss mse gives a mean, and so cannot be used with series.quantiles")
        # Building the variants checks each model's own `train` keys.
        self.variants()
        return self

    @property
    def validation_metrics(self) -> tuple[Metric, ...]:
        return self.series.metrics

    @property
    def group(self) -> str | None:
        return self.series.id

    @property
    def time_column(self) -> str | None:
        return self.series.time if self.series.has_dates else None

    def joins_to_rows(self, key: Sequence[str]) -> bool:
        """A calendar matches the steps to which transactions add up, and not their own times."""
        return self.series.aggregate == "none" or self.series.time not in key

    @property
    def wide_series(self) -> Series | None:
        return self.series if self.series.layout == "wide" else None

    @property
    def implied_columns(self) -> dict[str, str]:
        return {DEFAULT_ID: ONLY_SERIES} if self.series.id == DEFAULT_ID else {}

    @property
    def number_patterns(self) -> list[str]:
        return ["*"] if self.wide_series else super().number_patterns

    def required_columns(self, columns: list[str] | None = None, *, main: bool = True) -> list[RequiredColumn]:
        series = self.series
        required_columns = [
            RequiredColumn(series.id, "key", "series.id"),
            RequiredColumn(series.time, "time" if series.has_dates else "step", "series.time"),
            RequiredColumn(series.target, "number", "series.target"),
        ]
        for key in ("future", "past", "static"):
            required_columns += [
                RequiredColumn(name, "id" if name in series.categorical else "number", f"series.{key}")
                for name in getattr(series, key)
            ]
        return required_columns

    def preparation(self) -> object:
        return self.series

    def variants(self) -> dict[str, Variant]:
        models = {self.model.network: self.model} if self.model else self.models
        variants = {}
        for name, model in models.items():
            train = ForecastTrain.model_validate(self.train.model_dump(exclude_unset=True) | model.train)
            variants[name] = Variant(
                model.model_dump(mode="json", exclude=_NOT_OF_NETWORK) | {"type": model.network, "name": name}, train
            )
        return variants

    @property
    def portfolio(self) -> ForecasterOptions | None:
        """The `model` section, unless it is of a network alone."""
        return self.model if self.model and self.model.type not in self.model.NETWORKS else None

    def selection(self) -> object:
        return self.portfolio and (self.portfolio.named_members, self.portfolio.pretrained)
