"""Giving a stored model a state: of the ingested events, or of a replay."""

from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import Column
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.inference_inputs import current_side_tables
from rec_spark.errors import RecSparkError
from rec_spark.features.event_kinds import ONE_KIND
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.keyed_tables import write_keyed_store
from rec_spark.lake.splits import ROW_HASH
from rec_spark.past.events import Events
from rec_spark.past.state_building import build_state, state_settings
from rec_spark.past.weights import training_mean_weight
from rec_spark.recommenders.point_in_time import PointInTime
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.state.counting import StateSettings
from rec_spark.state.live import POINTER, Pointer
from rec_spark.state.segments import ITEM_FEATURES, Segment, write_without_users
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest

_HAS_EVENT = "_rec_spark_has_event"


def settings_for(
    model: StoredRecommender, events: Events, config: RecommenderConfig, ingested: IngestManifest
) -> StateSettings:
    """Return the settings of the state that a model reads, for events as they are now ingested."""
    if model.portfolio:
        stored = model.portfolio.state
        current = state_settings(events, ingested.id_forms)
        return stored.model_copy(update={"verbatim": current.verbatim, "repeats": config.data.repeats})
    return state_settings(
        events,
        ingested.id_forms,
        repeats=config.data.repeats,
        mean_weight=training_mean_weight(config.label, events.frame),
        half_lives=(model.trend.half_life,) if model.trend else (),
        kinds=model.features.kinds or ONE_KIND,
    )


def write_item_features(
    item_columns: Sequence[str],
    events: Events,
    folder: str,
    *,
    is_known: Column | None = None,
    side_tables: Sequence[SideTable] = (),
) -> None:
    """Store each item's features beside a state, as its latest known event has them, or else its first.

    An item with no event has those of the `side_tables`.
    """
    item, *names = item_columns
    if not names:
        return
    micros = F.unix_micros(column(events.time)) if events.time else F.lit(0)
    is_known = F.lit(True) if is_known is None else is_known
    order = F.struct(is_known, F.when(is_known, micros).otherwise(-micros), ROW_HASH)
    rows = events.frame.groupBy(events.item_text.alias(item)).agg(
        *(F.max_by(column(name), order).alias(name) for name in names)
    )
    if table := next((table for table in side_tables if list(table.key) == [item]), None):
        ids = table.frame.select(as_text(table.frame, item).alias(item))
        has_event = replace(table, frame=rows.select(column(item), F.lit(True).alias(_HAS_EVENT)), time=None)
        others = with_side_tables(
            has_event.joined_to(ids, [_HAS_EVENT]).where(F.col(_HAS_EVENT).isNull()), side_tables, names
        )
        rows = rows.unionByName(
            others.select(*(column(each) for each in others.columns if each in (item, *names))),
            allowMissingColumns=True,
        )
    any_spelling = [] if item in Segment(folder).settings.verbatim else [item]
    write_keyed_store(
        [SideTable("the items", rows, [item], any_spelling)],
        storage.join(folder, ITEM_FEATURES),
        scratch=f"{folder}-scratch",
    )
    storage.remove(f"{folder}-scratch")


def ingested_events(context: Context, model: StoredRecommender) -> PointInTime:
    return PointInTime.now(
        context, model.user, model.item, model.required([model.user, *model.item_columns]), newest=True
    )


def with_state(
    context: Context, model: StoredRecommender, folder: str, *, before: int | None = None
) -> StoredRecommender:
    """Return the model with the state of the ingested events, or of those before a microsecond."""
    config = context.config
    assert isinstance(config, RecommenderConfig)
    # A job that only scores may have no ingested rows.
    if context.last_manifest(IngestManifest) is None and model.bundle.state:
        return model
    past = ingested_events(context, model)
    settings = settings_for(model, past.events, config, past.ingested)
    if settings.is_timed and not past.events.time:
        raise RecSparkError(
            "The model reads the events' times, so the config needs data.time, and every source that column."
        )
    build_state(past.before(before).events if past.events.time else past.events, settings, folder)
    side_tables = (
        current_side_tables(context, model.required(model.item_columns)) if len(model.item_columns) > 1 else []
    )
    write_item_features(model.item_columns, past.events, folder, side_tables=side_tables)
    return model.with_folders(state=folder)


def with_carried_state(
    context: Context, config: RecommenderConfig, model: StoredRecommender, folder: str
) -> StoredRecommender:
    """Return the model with the state to register. That names no user, unless `serving.carry` has `past`."""
    if "past" in config.serving.carry:
        with_state(context, model, folder)
    else:
        with context.scratch() as scratch:
            with_state(context, model, scratch)
            copy_without_users(scratch, folder)
    if config.serving.live:
        Pointer(folder=storage.without_secrets(context.path(layout.LIVE))).write(storage.join(folder, POINTER))
    return model.with_folders(state=folder)


def copy_without_users(state: str, folder: str) -> None:
    write_without_users(Segment(state), folder)
    if storage.exists(features := storage.join(state, ITEM_FEATURES)):
        storage.copy_folder(features, storage.join(folder, ITEM_FEATURES))
