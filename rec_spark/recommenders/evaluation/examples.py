"""A few users' latest items beside their recommendations, for the report."""

import re

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.datasets.ingested import IngestedTables
from rec_spark.lake.columns import as_text, column
from rec_spark.members.replay import WANTED
from rec_spark.past.events import Events
from rec_spark.past.profiles import favourite_items
from rec_spark.recommenders.evaluation.targets import HAS_PAST
from rec_spark.workspace.manifests import Example

_USERS = 10
_ITEMS = 5
_NAME_COLUMN = re.compile(r"(.*[ _])?(title|name|description)", re.IGNORECASE)


def example_lists(tables: IngestedTables, users: DataFrame, earlier: Events, lists: DataFrame) -> tuple[Example, ...]:
    """Return examples for users that a hash picks, and not for the best ones. Their ids are left out."""
    by_id = users.select(as_text(users, earlier.user).alias("user"), WANTED, HAS_PAST)
    wanted = {row["user"]: row[WANTED] for row in by_id.orderBy(F.desc(HAS_PAST), F.xxhash64("user")).head(_USERS)}
    their_events = earlier.where(earlier.user_text.isin(*wanted))
    recent = dict(map(tuple, favourite_items(their_events, count=_ITEMS, most_recent=True).collect()))
    recommended: dict[str, list[str]] = {user: [] for user in wanted}
    for row in lists.where(F.col("user").isin(*wanted) & (F.col("rank") <= _ITEMS)).orderBy("rank").collect():
        recommended[row["user"]].append(row["item"])

    shown_items = {item for items in (*recent.values(), *recommended.values()) for item in items}
    names = _item_names(tables, earlier.item, shown_items)
    return tuple(
        Example(
            number=number,
            recent=tuple(names.get(item, item) for item in recent.get(user, ())),
            recommended=tuple(names.get(item, item) for item in items),
            hits=tuple(item in wanted[user] for item in items),
        )
        for number, (user, items) in enumerate(recommended.items(), 1)
    )


def _item_names(tables: IngestedTables, item: str, items: set[str]) -> dict[str, str]:
    """Return the items' names, from the first side table of items that has a column such as `title` or `name`."""
    for number, join in enumerate(tables.context.config.data.joins):
        table = tables.table(f"join{number}")
        name_columns = [name for name in table.columns if _NAME_COLUMN.fullmatch(name) and name != item]
        if list(join.key) == [item] and name_columns:
            named = table.select(as_text(table, item).alias("item"), column(name_columns[0]).cast("string"))
            return {key: name[:100] for key, name in named.where(F.col("item").isin(*items)).dropna().collect()}
    return {}
