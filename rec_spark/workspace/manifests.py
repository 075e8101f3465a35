"""The manifests, in which each stage records its last successful run."""

import hashlib
import json
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pydantic import Field
from pydantic_core import to_jsonable_python
from typing_extensions import Self

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.config import Config
from rec_spark.features.fitted import Turnover
from rec_spark.features.time_forms import TimeForm
from rec_spark.lake.ids import IdForm
from rec_spark.lake.tables import Snapshot
from rec_spark.metrics.intervals import Replicates, difference_intervals, intervals
from rec_spark.records import Document, Record
from rec_spark.sources.identity import RowKey
from rec_spark.sources.periods import Period
from rec_spark.tasks.task import LabelStatistics
from rec_spark.training.job import Outcome


def fingerprint(*values: object) -> str:
    return hashlib.sha256(json.dumps(to_jsonable_python(values), sort_keys=True).encode()).hexdigest()[:16]


def new_id() -> str:
    return uuid.uuid4().hex[:12]


class Manifest(Document):
    """A stage's result. Its paths are relative to the pipeline's folder, so that a workspace can move."""

    STAGE: ClassVar[str]
    EARLIER: ClassVar["type[Manifest] | None"] = None
    """The stage whose result this one reads."""

    id: str = Field(default_factory=new_id)
    settings: str
    """A fingerprint of the config keys that the stage depends on."""
    inputs: str
    """A fingerprint of the sources, or the id of the earlier stage's manifest."""

    @classmethod
    def settings_fingerprint(cls, config: Config) -> str:
        raise NotImplementedError

    @property
    def earlier_id(self) -> str:
        """The id of the earlier stage's result that this one read."""
        return self.inputs

    def outputs(self) -> list[str]:
        """Return the paths that must still exist for the stage to be skipped."""
        return []


class IngestedSource(Record):
    table: Snapshot
    rows: int
    rejected: int
    has_unique_keys: bool = False
    """Whether a pinned source is known to have no two rows with the same key."""
    is_all_readable: bool = False
    """Whether a pinned source is known to have no row to leave out, so that none is looked for."""
    has_repeats: bool = False
    """Whether a side table may have rows that are repeated whole, which count once."""

    @property
    def is_copy(self) -> bool:
        """Whether ingest wrote the table, and so has applied `data.where` and `data.sample` already."""
        return not self.table.in_catalog and self.table.location.startswith("tables/")


class IngestManifest(Manifest):
    STAGE = "ingest"

    sources: dict[str, IngestedSource]
    """The sources by role: `train` for the main source, `validation`, `test`, then `join0`, `join1` and so on."""
    rejects: Snapshot | None = None
    reading: str
    """A fingerprint of how the main source was read."""
    files: tuple[str, ...] = ()
    """A fingerprint of each file whose rows are in the main source's table."""
    listing: str | None = None
    """If every source is plain files, a fingerprint of their names, sizes and times."""
    read_at: float = 0.0
    """Every row that the sources had at this time has been read. It is in seconds since 1970."""
    period: Period = Period()
    rows: int
    """The number of the main source's rows within the period."""
    newest: int | None = None
    """The time of the latest of those rows, in microseconds since 1970."""
    unmatched: dict[str, int] = {}
    """For each side table, the number of rows that have no match in it."""
    row_key: RowKey | None = None
    """What identifies a row. With None, as for a forecaster, all of its values do."""
    production: "IngestManifest | None" = None
    """If this ingest is a backfill, the ingest of later rows that inference continues to read."""
    time_forms: dict[str, TimeForm] = {}
    """By role, how each source that has the time column writes it."""
    time_zone: str | None = None
    """The zone in which the times were read, and in which every later command reads them."""
    id_forms: dict[str, IdForm] | None = None
    """The text columns whose ids have a form. With None, every id is taken as it is spelled."""
    forgotten: str | None = None
    """A fingerprint of the forgotten ids that these tables no longer have."""
    has_unnamed_time: bool = False
    """Whether the rows' time is a column `timestamp` that the config does not name."""
    list_column: str | None = None
    """The column whose lists of items have become rows."""

    def any_spelling(self, names: Iterable[str]) -> list[str]:
        """Return those of the columns in which "7.0" is the id 7."""
        return [] if self.id_forms is None else [name for name in names if self.id_forms.get(name) != "decimal"]

    @property
    def max_total_rows(self) -> int:
        """An upper bound on the number of rows in all the splits together."""
        return self.rows + sum(self.sources[role].rows for role in ("validation", "test") if role in self.sources)

    @classmethod
    def read_options_fingerprint(cls, config: Config) -> str:
        data = config.data.model_dump(exclude=config.data.AFTER_INGEST)
        return fingerprint(data, config.required_columns(), config.number_patterns, config.keeps_source_order)

    @classmethod
    def settings_fingerprint(cls, config: Config) -> str:
        return fingerprint(cls.read_options_fingerprint(config), config.data, *config.proposal_tables.items())

    def outputs(self) -> list[str]:
        # Only Spark may be able to open a pinned source that is at a URL.
        tables = [source.table for source in self.sources.values()]
        return [table.location for table in tables if not (table.in_catalog or storage.is_url(table.location))]


class FeatureReport(Record):
    name: str
    kind: str
    cardinality: int | None = None
    null_share: float
    unknown_share: float | None = None
    """The share of unknown values in the validation split."""


class Parent(Record):
    """The registered model that a run warm-starts from."""

    version: str
    folder: str
    """The path of the model's copy, relative to the pipeline's folder."""


class SplitParameters(Record):
    """What is needed, besides the config and the rows, to repeat a split."""

    cutoffs: tuple[int, int] | None = None
    moved_to_training: tuple[str, ...] = ()
    """Parquet folders with the rows that the config would hold out, but that an earlier model has trained on."""
    trains_on_all: bool = False
    """Whether every row is a training row, as in a refit."""
    keeps_lists_whole: bool = False
    """Whether a list stays in one split even if its group is a feature."""
    ignores_strays: bool = True
    """Whether a split by duration passes over the rows in the far future when it looks for the newest."""


class TrendSettings(Record):
    """How the trend of a retriever, and that of the trending baseline, is computed."""

    half_life: int
    """In seconds."""
    is_used: bool
    """False if only the baseline has a trend."""
    bandwidth: float
    """How far apart in time, as a share of the training rows, a row and its negatives typically are."""


class PreparedData(Record):
    """The encoded table that a family prepares from the ingested rows, and its statistics."""

    table: Snapshot
    rows: dict[str, int]
    label: LabelStatistics = LabelStatistics()
    split: SplitParameters = SplitParameters()
    label_means: dict[str, float] | None = None
    """By column, the threshold at which each `binarize: mean` is settled. None if that was not recorded."""
    class_shares: tuple[float, ...] = ()
    """The share of each class among a classifier's training rows."""
    catalogue: Snapshot | None = None
    """A retriever's items, with their features."""
    report: tuple[FeatureReport, ...] = ()
    trend: TrendSettings | None = None
    has_validation_queries: bool = False
    """Whether the table holds a top-k problem on which a retriever is validated."""
    turnover: dict[str, Turnover] = {}
    """For a warm start, the ids that each vocabulary has gained and lost."""
    retrievers: tuple[Bundle, ...] = ()
    """A two-stage model's retrievers, which have been trained on all the training events."""
    series_tally: dict[str, int] = {}
    """For a forecaster, the numbers of series, of those too short to hold out, and of absent steps."""


class PrepareManifest(Manifest, PreparedData):
    STAGE = "prepare"
    EARLIER = IngestManifest

    features: str
    parent: Parent | None = None
    drift: dict[str, dict[str, float]] = {}
    """For each feature, how its null and unknown shares have changed since the previous run."""

    @classmethod
    def settings_fingerprint(cls, config: Config) -> str:
        return fingerprint(IngestManifest.settings_fingerprint(config), config.preparation())

    def outputs(self) -> list[str]:
        return [self.table.location, self.features, *(retriever.weights for retriever in self.retrievers)]


class RefitManifest(PrepareManifest):
    """The same rows as those of the prepare stage that `inputs` names, with none held out."""

    STAGE = "refit"


class FinishedRun(Record):
    run: str
    mlflow_run: str
    outcome: Outcome

    @property
    def weights(self) -> str:
        return f"{self.run}/{self.outcome.weights}"


class Lineage(Record):
    """Where a model came from. It is stored in each registered version's metadata."""

    prepared: str
    delta_versions: dict[str, Snapshot]
    started_from: str | None
    newest: int | None
    """The time of the latest row that the model may have seen, in microseconds since 1970."""
    period: Period | None = None
    row_key: RowKey | None = None
    split: SplitParameters = SplitParameters()
    """With the period, the row key and the config, this determines which rows of the pinned tables were trained on."""
    before_refit: dict[str, str] = {}
    """For a refit, the folders in the workspace of the model that was chosen and measured."""
    time_forms: dict[str, TimeForm] = {}
    """By role, how the pinned tables that ingest did not copy write their times."""
    forgotten: str | None = None
    """A fingerprint of the forgotten ids that the model is known not to have."""
    could_be_luck: bool = False
    """True if the model was measured before it was registered, and was not clearly better than chance."""


class Standing(Record):
    """One member's row of the leaderboard."""

    member: str
    figure: float | None = None
    """On the validation rows. That of a blend is on rows that did not fit it."""
    weight: float = 0.0
    """Its share of the model."""
    seconds: float | None = None
    """How long it took to fit and to measure."""
    milliseconds_per_thousand: float | None = None
    """What it adds to the serving of a thousand queries or rows."""
    note: str = ""
    """Why it was skipped, or how it failed."""


class Leaderboard(Record):
    metric: str
    standings: tuple[Standing, ...]

    def table(self) -> tuple[list[str], list[list[object]]]:
        headings = ["member", self.metric, "weight", "seconds", "ms to serve 1,000", ""]
        return headings, [[*dict(each).values()] for each in self.standings]


class TrainedModel(Record):
    fits: dict[str, FinishedRun]
    """Each model's run by the model's name, with the best first."""
    features: str
    code: str | None
    items: str | None
    selection: str | None = None
    leaderboard: Leaderboard | None = None
    lineage: Lineage
    retrievers: tuple[Bundle, ...] = ()

    @property
    def best(self) -> FinishedRun:
        return next(iter(self.fits.values()))

    def folders(self) -> dict[str, str]:
        """Return the folders of the model's bundle by name, relative to the pipeline's folder."""
        weights, *other_models = (fit.weights for fit in self.fits.values())
        bundle = Bundle(
            features=self.features,
            weights=weights,
            code=self.code,
            items=self.items,
            selection=self.selection,
            other_models=tuple(other_models),
            retrievers=self.retrievers,
        )
        return bundle.folders()


class TrainManifest(Manifest, TrainedModel):
    """The model that validation chose, and that `evaluate` and the gate measure."""

    STAGE = "train"
    EARLIER = PrepareManifest

    refit: TrainedModel | None = None

    @property
    def to_register(self) -> TrainedModel:
        return self.refit or self

    @property
    def earlier_id(self) -> str:
        return self.lineage.prepared

    @classmethod
    def settings_fingerprint(cls, config: Config) -> str:
        tracked_in = (config.mlflow.tracking_uri, config.mlflow.experiment)
        return fingerprint(
            PrepareManifest.settings_fingerprint(config), config.variants(), config.selection(), tracked_in
        )

    def outputs(self) -> list[str]:
        models = (self, self.to_register)
        return [
            *(fit.weights for each in models for fit in each.fits.values()),
            *filter(None, (each.selection for each in models)),
        ]


class Chart(Record):
    title: str
    axes: tuple[str, str]
    lines: dict[str, tuple[list[float], list[float]]]
    bands: dict[str, tuple[list[float], list[float], list[float]]] = {}
    """Shaded areas by name: the x values, the lower edge and the upper edge."""


class Slice(Record):
    """The metrics on the held-out rows that have one value of a column or of a default breakdown."""

    by: str
    value: str
    count: int
    """The number of rows, for a retriever of users, and for a forecaster of forecasts."""
    methods: dict[str, dict[str, float]]


class Example(Record):
    """One user's latest items, beside what the model recommends. An item is shown by its name if it has one."""

    number: int
    """The user's place among the examples. The user's id is not kept."""
    recent: tuple[str, ...]
    recommended: tuple[str, ...]
    hits: tuple[bool, ...]
    """Whether the user went on to take each recommended item."""


class EvaluationResults(Record):
    """The metrics of several methods on the same held-out rows."""

    methods: dict[str, dict[str, float]]
    """Each method's metrics, by the method's name. The trivial method is `baseline`."""
    charts: tuple[Chart, ...] = ()
    intervals: dict[str, dict[str, tuple[float, float]]] = {}
    """The 95% confidence interval of each method's metrics."""
    differences: dict[str, dict[str, tuple[float, float]]] = {}
    """For each other method, the 95% confidence interval of the first model's metrics minus that method's."""
    slices: tuple[Slice, ...] = ()
    examples: tuple[Example, ...] = ()
    importances: dict[str, float] = {}
    """For a ranker, how much worse its first validation metric gets when each feature is shuffled."""
    chosen: str | None = None
    """For a forecaster, the network or the baseline that `model` stands for."""
    could_be_luck: bool = False
    """True if the first model's AUC (or recall, or MCC for text) is less than three standard errors above chance."""
    omitted: dict[str, str] = {}
    """Why each baseline or other part that failed was left out."""
    replicates: dict[str, dict[str, list[float]]] = Field(default={}, exclude=True)
    """Each method's jackknife replicates, by which methods that were measured apart are paired. They are not stored."""

    def with_metrics(self, more: Mapping[str, dict[str, float]]) -> Self:
        """Add more metrics to the methods that have any."""
        return self.model_copy(
            update={"methods": {name: own | more.get(name, {}) for name, own in self.methods.items()}}
        )

    @classmethod
    def with_intervals(
        cls, methods: dict[str, dict[str, float]], replicates: dict[str, Replicates], **fields: Any
    ) -> Self:
        """Return results with their intervals, and with those of the first method's differences from the others."""
        return cls(
            methods=methods,
            intervals={name: intervals(methods[name], replicates[name]) for name in methods},
            differences=difference_intervals(methods, replicates),
            replicates=replicates,
            **fields,
        )


class EvaluateManifest(Manifest, EvaluationResults):
    STAGE = "evaluate"
    EARLIER = TrainManifest

    split: str | None
    """The split that was measured: `test`, or `validation` if there are no test rows."""

    @classmethod
    def settings_fingerprint(cls, config: Config) -> str:
        return fingerprint(config.model_dump(include={"evaluate"}))

    @property
    def metric_intervals(self) -> dict[str, tuple[float, float]]:
        """The confidence intervals, under the names of `metrics`."""
        return {
            name if method == "model" else f"{method}_{name}": interval
            for method, intervals in self.intervals.items()
            for name, interval in intervals.items()
        }

    @property
    def metrics(self) -> dict[str, float]:
        """The model's metrics, and those of each other method with the method's name as a prefix."""
        return {
            name if method == "model" else f"{method}_{name}": value
            for method, method_metrics in self.methods.items()
            for name, value in method_metrics.items()
        }


class RegisterManifest(Manifest):
    STAGE = "register"
    EARLIER = TrainManifest

    name: str
    version: int
    mlflow_run: str
    promoted: bool
    reason: str

    @classmethod
    def settings_fingerprint(cls, config: Config) -> str:
        return fingerprint(config.mlflow, *config.carried_parts)

    @property
    def model_uri(self) -> str:
        return f"models:/{self.name}/{self.version}"
