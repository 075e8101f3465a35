"""Settling what each kind of event is worth, on the validation rows, unless the config says."""

import itertools
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import functions as F

from rec_spark.config.recommender import RecommenderConfig
from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.features.event_kinds import MAX_KINDS, EventKinds
from rec_spark.lake.clock import tomorrow
from rec_spark.lake.columns import as_text
from rec_spark.lake.spark_versions import to_arrow_table
from rec_spark.lake.splits import SPLIT, uniform_draw
from rec_spark.members.choosing import Validation
from rec_spark.members.counted import Neighbours, Trending
from rec_spark.members.member import ItemColumns, MemberSettings
from rec_spark.members.replay import STEP, WANTED
from rec_spark.past.events import Events
from rec_spark.past.state_building import as_state_events, state_settings
from rec_spark.past.steps import Steps
from rec_spark.state.counting import EVENTS, distinct, item_counts, pair_counts
from rec_spark.state.segments import write_segment
from rec_spark.state.state import State
from rec_spark.terminal import say
from rec_spark.workspace.manifests import new_id

_WORTHS = (0.25, 0.02, 0.08, 0.6, 1.0)
"""The values that are tried. The first is kept if there are no validation rows."""
# The trial runs on the driver, on the events of a sample of the users.
_SAMPLE_EVENTS = 300_000
_SAMPLE_QUERIES = 3000
_CUTOFF = 10


def settle_kinds(config: RecommenderConfig, events: Events, scratch: str) -> EventKinds | None:
    if (options := config.data.events) is None:
        return None
    assert events.kind is not None
    counted = events.where(F.col(SPLIT) == "train").frame.groupBy(events.kind.alias("kind"))
    totals = counted.agg(F.count("*").alias("events"), F.mode(as_text(events.frame, options.column)).alias("spelling"))
    found = totals.orderBy(F.desc("events"), "kind").limit(MAX_KINDS + 1).collect()
    counts = {row.kind: row.events for row in found}
    if len(counts) > MAX_KINDS:
        raise RecSparkError(
            f"{options.column} has more than the limit of {MAX_KINDS} kinds of event, among them {listing(counts)}. "
            "Choose some with data.where."
        )
    for name in (options.target, *options.weights):
        if name not in counts:
            raise RecSparkError(
                f"data.events names the kind {name!r}, but the training rows have {listing(counts)}."
                f"{suggestion(name, counts)}"
            )
    given = {options.target: 1.0} | options.weights
    kinds = EventKinds(
        column=options.column,
        target=options.target,
        weights=dict.fromkeys(counts, _WORTHS[0]) | given,
        spellings={row.kind: row.spelling for row in found},
    )
    if open_kinds := [name for name in counts if name not in given]:
        kinds = _tried_in_turn(config, events, kinds, open_kinds, sum(counts.values()), scratch)
    say(f"The kinds of event are worth {listing(f'{name} {kinds.weights[name]:g}' for name in kinds.names)}.")
    return kinds


def _tried_in_turn(
    config: RecommenderConfig, events: Events, kinds: EventKinds, names: Sequence[str], event_count: int, scratch: str
) -> EventKinds:
    """Measure each worth by the members that only count, which are quick to build again."""
    is_sampled = uniform_draw(F.xxhash64(events.user_text), "kinds") < _SAMPLE_EVENTS / event_count
    sample = events.where(is_sampled & (F.col(SPLIT) != "test"))
    settings = state_settings(sample, None, has_pairs=True, repeats=config.data.repeats)
    step = Steps().of(sample, F.col(SPLIT) == "validation")
    rows = to_arrow_table(as_state_events(sample, settings, newest=tomorrow(), step=step)).cast(EVENTS)
    rows, _ = distinct(rows, settings)
    targets = rows.filter(pc.and_(pc.equal(rows["step"], 1), pc.equal(rows["kind"], kinds.target)))
    wanted = (
        targets.group_by("user", use_threads=False).aggregate([("item", "distinct")])[:_SAMPLE_QUERIES].combine_chunks()
    )
    if not wanted.num_rows:
        return kinds
    queries = {
        events.user: wanted["user"].chunk(0),
        WANTED: wanted["item_distinct"].chunk(0),
        STEP: pa.repeat(1, len(wanted)),
    }

    def merit(weights: dict[str, float]) -> float:
        trial = settings.model_copy(update={"kinds": kinds.model_copy(update={"weights": weights})})
        folder = f"{scratch}/{new_id()}"
        write_segment(folder, trial, rows, item_counts(rows, trial), pair_counts(rows, trial, clock=0), clock=0)
        validation = Validation(State.open(folder), queries, ItemColumns(events.item, []), _CUTOFF)
        trending = validation.measure(Trending(MemberSettings(type="trending"), ""), None)
        return (
            trending.merit
            + validation.measure(Neighbours(MemberSettings(type="neighbours"), ""), trending.member).merit
        )

    weights, best = kinds.weights, merit(kinds.weights)
    for name, worth in itertools.product(names, _WORTHS[1:]):
        if (value := merit(weights | {name: worth})) > best:
            weights, best = weights | {name: worth}, value
    return kinds.model_copy(update={"weights": weights})
