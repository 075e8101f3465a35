"""What the stages need of a family of models. Recommenders, forecasters and text classifiers each have one."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from rec_spark.bundle.manifest import Bundle
from rec_spark.config import Config
from rec_spark.errors import RecSparkError
from rec_spark.sources.reader import Source
from rec_spark.workspace.manifests import (
    EvaluationResults,
    IngestManifest,
    PreparedData,
    PrepareManifest,
    SplitParameters,
    TrainManifest,
)

if TYPE_CHECKING:
    from rec_spark.workspace.context import Context
    from rec_spark.workspace.model_copies import RegisteredModel

AnyConfig = TypeVar("AnyConfig", bound=Config)


@dataclass(frozen=True)
class Interface:
    inputs: Sequence[str]
    outputs: Mapping[str | None, str | None]
    """Each column's type in MLflow's words, or none for any."""
    example: Mapping[str, list[object]]
    """A request of made-up values, since the registry is to hold no real row."""
    optional: Collection[str] = ()
    params: Mapping[str, int] = field(default_factory=dict)


class Family(ABC, Generic[AnyConfig]):
    KEY: ClassVar[str]
    """The name under which a registered model records its family."""
    KIND: ClassVar[str]
    """As a message names one of its models."""
    PREDICTOR: ClassVar[str]
    """The import path of the class that the registered model calls."""
    PACKAGES: ClassVar[tuple[str, ...]] = ()
    """What the registered model needs, besides what every one does."""
    EXTRA: ClassVar[str]
    """The extra that installs those."""

    def __init__(self, context: "Context", config: AnyConfig) -> None:
        self.context, self.config = context, config
        if missing := [name for name in self.PACKAGES if find_spec(name) is None]:
            raise RecSparkError(f"{self.KIND} needs {missing[0]}. Install rec_spark's `{self.EXTRA}` extra.")

    @property
    @abstractmethod
    def learner(self) -> str:
        """The import path of the `Learner` that a rank trains."""

    def reshaped(self, source: Source) -> Source:
        """A source, with a row for each thing that the config's columns describe."""
        return source

    @abstractmethod
    def prepare(
        self, ingested: IngestManifest, split: SplitParameters, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        """Write the encoded table, and into `folder` all that turns raw rows into encoded ones."""

    def check_parent(self, parent: Bundle, ingested: IngestManifest) -> None:
        """Refuse a warm start from a model that this config does not describe."""
        raise RecSparkError(f"{self.KIND} cannot continue from another.")

    def write_items(self, prepared: PrepareManifest, bundle: Bundle, folder: str) -> bool:
        """Store the catalogue's vectors, and say whether the model has one."""
        return False

    @abstractmethod
    def measure(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundles: Mapping[str, Bundle]
    ) -> EvaluationResults:
        """Each bundle, and the baseline, on the raw rows of a held-out part, through the code that will serve them."""

    @abstractmethod
    def compare(
        self,
        ingested: IngestManifest,
        prepared: PrepareManifest,
        split_name: str,
        challenger: Bundle,
        champion: "RegisteredModel",
    ) -> dict[str, dict[str, float]] | None:
        """The metrics of `model` and `champion` on the held-out rows that neither trained on, if there are any."""

    def show_examples(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundle: Bundle
    ) -> None:
        """Print a few rows of expected against predicted."""

    @abstractmethod
    def interface(self, trained: TrainManifest) -> Interface:
        """What the registered model takes and gives."""
