"""What the stages and the commands need from a family of models: recommenders, forecasters or text classifiers.

Every family implements `Family`. The protocols below are the commands that only some families have.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, Protocol, TypeVar, runtime_checkable

from pyspark.sql import DataFrame

from rec_spark.bundle.manifest import Bundle
from rec_spark.config import Config
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.root import Variant
from rec_spark.config.train import Train
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns
from rec_spark.serving.list_requests import ListOptions
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.destination import Destination
from rec_spark.sources.reader import Source
from rec_spark.workspace.contest import Blended, Contest
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import (
    EvaluationResults,
    IngestManifest,
    PreparedData,
    PrepareManifest,
    SplitParameters,
    TrainedModel,
)
from rec_spark.workspace.model_copies import RegisteredModel

FamilyConfig = TypeVar("FamilyConfig", bound=Config)

# The classes are named by path, so that a pipeline imports only its own family.
_FAMILY_CLASSES = {
    "recommender": "rec_spark.recommenders.family:Recommenders",
    "forecaster": "rec_spark.forecasting.family:Forecasters",
    "text_classifier": "rec_spark.text.family:TextClassifiers",
}


@dataclass(frozen=True)
class Interface:
    """The signature of a registered model."""

    inputs: Sequence[str]
    outputs: Mapping[str | None, str | None]
    """The MLflow type of each output column, or None for any type."""
    example: Mapping[str, list[object]]
    """A request of made-up values, since the registry must hold no real row."""
    optional: Collection[str] = ()
    params: Mapping[str, int | str | bool] = field(default_factory=dict)
    packages: Sequence[str] = ()
    """The packages that this model needs, besides those of its family."""


@dataclass(frozen=True)
class ListRequest:
    options: ListOptions = field(default_factory=ListOptions)
    queries: "str | DataFrame | None" = None
    """The rows that each get a list: users, or for `similar` items. With None, all the known ones do."""
    items: "str | DataFrame | None" = None
    """The items that may be listed. With None, all may be."""
    index: str = "exact"
    runtime: Runtime = field(default_factory=Runtime)

    def __post_init__(self) -> None:
        if self.index not in ("exact", "faiss"):
            raise RecSparkError(f"The index is exact or faiss, and not {self.index!r}.")


class Family(ABC, Generic[FamilyConfig]):
    PREDICTOR: ClassVar[str]
    """The import path of the class that the registered model calls."""
    PACKAGES: ClassVar[tuple[str, ...]] = ()
    """The packages that this family's models need, besides those that every model needs."""
    PLATEAU_STEPS: ClassVar[int] = 0
    """Validation may stall for about this many steps, until a network finds its first interactions."""
    EXTRA: ClassVar[str]
    """The extra of rec_spark that installs `PACKAGES`."""

    def __init__(self, context: Context, config: FamilyConfig) -> None:
        self.context = context
        self.config = config
        if missing := [name for name in self.PACKAGES if find_spec(name) is None]:
            raise RecSparkError(f"{config.FAMILY_NAME} needs {missing[0]}. Install rec_spark's `{self.EXTRA}` extra.")

    @property
    @abstractmethod
    def learner(self) -> str:
        """The import path of the `Learner` that a rank trains."""

    @abstractmethod
    def prepare(
        self, ingested: IngestManifest, split: SplitParameters, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        """Write the encoded table, and store in `folder` the fitted state that encodes raw rows."""

    @abstractmethod
    def prepare_refit(
        self, ingested: IngestManifest, prepared: PrepareManifest, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        """Do as `prepare` did for `prepared`, with the same meaning of the label, but hold no row out."""

    def initial_split(self, ingested: IngestManifest) -> SplitParameters:
        """Return those parameters of the split that the config leaves to the family and the data."""
        return SplitParameters()

    def earlier_models(self, ingested: IngestManifest, split: SplitParameters) -> list[Context]:
        """Return the contexts of the models that must be trained before `prepare`. Each has its rows ingested."""
        return []

    def variants(self, prepared: PrepareManifest) -> dict[str, Variant]:
        """Return the config's models, with any defaults that follow from the prepared data."""
        return self.config.variants()

    def settled_config(self, prepared: PrepareManifest) -> Config:
        """Return the config with the task that `prepare` has found, on which its metrics depend."""
        return self.config

    def train_for_ranks(self, train: Train, ranks: int) -> Train:
        """Return a variant's settings with the default batch size and epochs for this number of ranks."""
        return train

    def check_parent(self, parent: Bundle, ingested: IngestManifest) -> None:
        """Refuse a warm start from a model that this config does not describe."""
        raise RecSparkError(f"{self.config.FAMILY_NAME} cannot continue from another model.")

    def write_items(
        self, prepared: PrepareManifest, bundle: Bundle, folder: str, validation_metrics: Mapping[str, float]
    ) -> bool:
        """Store the vectors of the model's catalogue, and return False if the model has no catalogue."""
        return False

    def revalidated(self, prepared: PrepareManifest, bundle: Bundle) -> dict[str, float]:
        """Return those of a trained network's validation figures that the family has measured again."""
        return {}

    @property
    def stand_in_options(self) -> dict[str, Any] | None:
        """If the config tries members beside its network, the `model` section of a model that has no network."""
        return None

    def blend(self, prepared: PrepareManifest, contest: Contest) -> Blended:
        """Try the members, cheap ones first, and store the best of them or their blend."""
        raise NotImplementedError

    def write_selection(self, prepared: PrepareManifest, bundle: Bundle, folder: str) -> bool:
        """Store what the validation rows choose after training, and return False if they choose nothing."""
        return False

    def write_refit_selection(self, prepared: PrepareManifest, chosen: Bundle, folder: str) -> bool:
        """Store the selection of a refit of `chosen`, and return False if it is the same as that model's."""
        return False

    @abstractmethod
    def measure(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundles: Mapping[str, Bundle]
    ) -> EvaluationResults:
        """Measure each bundle and the baseline on a held-out split's raw rows, with the code that serves them."""

    @abstractmethod
    def compare(
        self,
        ingested: IngestManifest,
        prepared: PrepareManifest,
        split_name: str,
        challenger: Bundle,
        champion: RegisteredModel,
    ) -> EvaluationResults | None:
        """Measure `model` and `champion` on the held-out rows that neither trained on, or return None if none are.

        The results have the interval of the two models' difference.
        """

    def show_examples(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundle: Bundle
    ) -> None:
        """Print the expected and the predicted values of a few raw rows, which only `--verbose` asks for."""

    @abstractmethod
    def interface(self, trained: TrainedModel) -> Interface:
        """Describe what the registered model takes and returns."""


def family_of(context: Context) -> Family[Config]:
    return resolve_name(_FAMILY_CLASSES[context.config.FAMILY])(context, context.config)


@runtime_checkable
class CanScore(Protocol):
    """A family with the command `score`."""

    @abstractmethod
    def required_inputs(self, bundle: Bundle) -> list[RequiredColumn]:
        """Return the columns that a model reads."""

    @abstractmethod
    def score(self, source: Source, bundle: Bundle, runtime: Runtime, *, name: str) -> DataFrame:
        """Return the source's rows unchanged, with their scores in the column `name`. An unreadable row's is null."""

    @abstractmethod
    def score_here(self, columns: Columns, bundle: Bundle, runtime: Runtime, *, name: str) -> Columns | None:
        """Return the columns that `score` adds, computed in this process, or None if the model needs Spark."""


@runtime_checkable
class CanRetrieve(Protocol):
    """A family with the commands `recommend`, `similar`, `complete`, `audience` and `vectors`."""

    @abstractmethod
    def recommend(self, bundle: Bundle, request: ListRequest) -> DataFrame:
        """Return each query's best items, with `rank` and `score`."""

    @abstractmethod
    def similar(self, bundle: Bundle, request: ListRequest) -> DataFrame:
        """Return each item's nearest items, with `rank` and `score`."""

    @abstractmethod
    def queries_of(self, bundle: Bundle, request: ListRequest) -> tuple[DataFrame, str]:
        """Return the rows that `recommend` would take as its queries, and the name of their id."""

    @abstractmethod
    def complete(self, bundle: Bundle, request: ListRequest) -> DataFrame:
        """Return the items that go with each basket, whose rows are the request's `queries`."""

    @abstractmethod
    def audience(self, bundle: Bundle, request: ListRequest) -> DataFrame:
        """Return the best users for each of the request's `items`."""

    @abstractmethod
    def vectors(self, bundle: Bundle, side: str, rows: "str | DataFrame | None", runtime: Runtime) -> DataFrame:
        """Return the id and the `vector` of each query, or on the side `candidate` of each item."""


@runtime_checkable
class CanRevise(Protocol):
    """A family whose registered models can be changed with no training, by `refresh` and `forget`."""

    @abstractmethod
    def with_carried(self, bundle: Bundle, folder: str) -> Bundle:
        """Return the bundle with its trend and all that `serving.carry` names as of now. New files go in `folder`."""

    @abstractmethod
    def interface_of(self, bundle: Bundle) -> Interface:
        """Describe what a model with these files takes and returns."""


@runtime_checkable
class CanStream(Protocol):
    """A family with the command `stream`."""

    @abstractmethod
    def stream_trigger(self, output: Destination | None, *, top: int, is_ours: bool) -> Callable[[], object]:
        """Return the function that takes in what has arrived. `is_ours` says that `output` is an earlier stream's."""

    @abstractmethod
    def erase_live_state(self) -> None:
        """Remove the forgotten ids from what the stream has written."""


@runtime_checkable
class CanForecast(Protocol):
    """A family with the command `forecast`."""

    @abstractmethod
    def time_zone(self, bundle: Bundle) -> str | None:
        """Return the zone in which a model's days begin, if it is known."""

    @abstractmethod
    def forecast(
        self, bundle: Bundle, runtime: Runtime, *, history: "str | DataFrame | None", future: "str | DataFrame | None"
    ) -> DataFrame:
        """Return the next horizon of each series."""


@runtime_checkable
class CanPlanSharding(Protocol):
    """A family with the command `plan`."""

    @abstractmethod
    def plan(self, *, gpus: int, gpu_memory: float, gpus_per_host: int, host_memory: float) -> str:
        """Describe where each embedding table would go. Memory is in GB, for one GPU and for one host."""
