"""The cut-offs of a two-stage model, and the retrievers that are trained up to each."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone

from pyspark.sql import functions as F

from rec_spark.config.data import seconds
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.splitting import SplitRows, split_rows
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column
from rec_spark.recommenders.evaluation.targets import end_of
from rec_spark.terminal import say
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, SplitParameters, fingerprint

# A cut-off with a smaller share of the training events before it says little about the sources as they will be.
_LEAST_SHARE_BEFORE = 0.1


class TooFewEvents(RecSparkError):
    """Raised when no cut-off has enough of the training events before it."""


@dataclass(frozen=True)
class Cutoffs:
    """Times in microseconds since 1970. An event at a cut-off is known at it."""

    training: list[int]
    last: int
    """The end of the training events, at which the validation lists are proposed."""


def split_with_test_horizon(context: Context, config: RecommenderConfig, ingested: IngestManifest) -> SplitParameters:
    """Unless the config sizes the test split, hold out one more horizon for it, if that leaves enough to train on."""
    if config.candidates is None or config.split.validation is None or config.split.test is not None:
        return SplitParameters()
    split = config.split.model_copy(update={"test": config.candidates.horizon})
    rows = split_rows(context, config.model_copy(update={"split": split}), ingested)
    if not rows.in_split("train").isEmpty() and not rows.in_split("validation").isEmpty():
        with suppress(TooFewEvents):
            choose_cutoffs(config, rows)
            return rows.parameters
    say("The events span too little time to hold out one more horizon as a test.")
    return SplitParameters()


def choose_cutoffs(config: RecommenderConfig, rows: SplitRows) -> Cutoffs:
    assert config.candidates is not None
    time, training = str(config.time_column), rows.in_split("train")
    last = end_of(training, time, rows.parameters, "validation")
    horizon = seconds(config.candidates.horizon) * 10**6
    wanted = [last - number * horizon for number in range(config.candidates.cutoffs, 0, -1)]
    micros = F.unix_micros(column(time))
    total, *counts = training.agg(F.count("*"), *(F.count_if(micros <= cutoff) for cutoff in wanted)).collect()[0]
    usable = [
        cutoff for cutoff, count in zip(wanted, counts, strict=True) if count and count >= _LEAST_SHARE_BEFORE * total
    ]
    if not usable:
        raise TooFewEvents(
            f"Of the {total:,} training events, {counts[-1]:,} come before {as_day(wanted[-1])}, which is one horizon "
            "before their end. That is too few to propose from. "
            "Shorten candidates.horizon or the split, or add older events."
        )
    return Cutoffs(usable, last)


def retriever_contexts(
    context: Context, config: RecommenderConfig, ingested: IngestManifest, cutoff: int
) -> list[Context]:
    """Return a context for each retriever, whose ingested rows end at the cut-off."""
    contexts = []
    for name, retriever in config.retriever_configs.items():
        key = fingerprint(ingested.id, retriever, cutoff)
        part = context.for_earlier_model(retriever, key, f"{name}, on the events up to {as_day(cutoff)}")
        changes = {
            "id": key,
            "settings": IngestManifest.settings_fingerprint(retriever),
            "period": ingested.period.model_copy(update={"end": cutoff + 1}),
            "newest": cutoff,
            "production": None,
        }
        part.write_manifest(ingested.model_copy(update=changes))
        contexts.append(part)
    return contexts


def as_day(micros: int) -> str:
    return f"{datetime.fromtimestamp(micros / 1e6, timezone.utc):%Y-%m-%d %H:%M} UTC"
