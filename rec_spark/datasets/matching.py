"""Refuse a side table that has stopped matching the rows, since a model would then get nulls for its features."""

from dataclasses import replace

from pyspark.sql import DataFrame

from rec_spark.errors import RecSparkError, listing
from rec_spark.lake.joins import SideTable
from rec_spark.lake.names import with_names_spelled_as
from rec_spark.lake.table_history import is_readable
from rec_spark.terminal import say
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest

# The share of the rows with no match may rise by this much. Fewer rows than this may all be of new ids.
_MOST_RISE = 0.5
_FEWEST_TO_JUDGE = 50


def check_matches(
    side_table: SideTable, rows: DataFrame, earlier: IngestManifest | None, *, is_training: bool = False
) -> int:
    """Return how many rows have no match, and refuse a share that is far above that of the `earlier` ingest."""
    unmatched, total = side_table.match_counts(rows)
    found = f"{unmatched:,} of {total:,} rows have no match in {side_table.name}"
    cause = f"Check that both spell {listing(side_table.key)} alike"
    if side_table.time:
        cause += f", and that the table keeps its history: an event takes only a row with an earlier {side_table.time}"
    if is_training and unmatched == total:
        raise RecSparkError(f"{found}. {cause}.")
    if earlier and side_table.name in earlier.unmatched and unmatched >= _FEWEST_TO_JUDGE:
        usual_share = earlier.unmatched[side_table.name] / max(earlier.rows, 1)
        if unmatched / total > usual_share + _MOST_RISE:
            remedy = "run `rec-spark ingest --force`" if is_training else "give the input the table's columns, empty"
            raise RecSparkError(
                f"{found}, where {usual_share:.0%} of the ingested rows had none. {cause}. "
                f"If the ids are new, {remedy}."
            )
    if unmatched:
        say(f"{found}. They are kept, with nulls.")
    return unmatched


def require_same_keys(context: Context, side_table: SideTable, role: str) -> None:
    """Refuse a side table that now has none of the keys of its ingested copy, as when their spelling has changed."""
    ingested = context.last_manifest(IngestManifest)
    if ingested is None or side_table.name not in ingested.unmatched or role not in ingested.sources:
        return
    source = ingested.sources[role]
    if not source.is_copy and not is_readable(context.spark, source.table):
        return
    copy = with_names_spelled_as(context.read(source.table), side_table.key, source=role)
    if set(side_table.key) <= set(copy.columns):
        lost, total = replace(side_table, event_time=None).match_counts(copy)
        if lost == total > 0:
            raise RecSparkError(
                f"{side_table.name} no longer has any {listing(side_table.key)} that it had when it was ingested. "
                "Check how it spells them. If the change is meant, run `rec-spark ingest`."
            )
