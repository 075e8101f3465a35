"""Find the role of each column from the names that this field's data sets use, and the task from the roles."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace

import pyarrow as pa
from pyspark.sql import types as T

from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.features.event_kinds import MAX_KINDS
from rec_spark.sources import cell_lists
from rec_spark.sources.cell_lists import SAMPLED_ROWS
from rec_spark.sources.times import TIME_TYPES
from rec_spark.starter.choices import Roles, Task
from rec_spark.starter.columns import FREE_TEXT, guess_feature, squashed
from rec_spark.starter.sample import Sample, sample_of

# Each role's patterns match a name's letters and digits, and an earlier pattern is preferred.
_PEOPLE = "user|customer|member|visitor|reviewer|client|account|shopper|listener|buyer|player"
_THINGS = "item|movie|film|product|article|track|song|artist|book|video|business|news|ad|game|anime|recipe|content|prop"
_USER = ("userid|uid", f"({_PEOPLE})(id|no)", _PEOPLE, "session(id)?")
_ITEM = ("itemid|iid", f"({_THINGS})(id|no)|sku|asin|isbn|stockcode", f"{_THINGS}|parentasin")
_LABEL = (
    "label",
    "(is|has)?click(ed|bool)?",
    "(book|user)?rating|overall|stars|relevance|grade",
    "(is)?(liked?|converted|attributed)|conversion|purchased|target|class|sentiment",
)
_GROUP = ("qid|query(id)?|(srch|search|list|slate)id",)
_TEXT = ("text|sentence|review(text)?|comment(text)?|body|message|tweet|content",)
_TEXT_PAIRS = (
    "(sentence|sent|text|question|string|title|s|q)[12ab]|[12]string",
    "premise|hypothesis",
    "question|query|claim|sentence|answer|passage|context|evidence",
)
_TEXT_LABEL = (
    "labels|goldlabel|isduplicate|(similarity|relatedness)(score)?|score",
    "classes|tags|categor(y|ies)|(topic|emotion|intent)s?|genres",
)
_TARGET = (
    "y",
    "(weekly|daily|monthly|unit|total)?sales|demand|units(sold)?|quantity|qty",
    "value|target|count|load",
    "close(last|price)?|revenue",
)
_TIME = (
    r"(unix)?(event|created|order|invoice|review|transaction|click|purchase|sales?)?(time(stamp)?|date(time)?|at)"
    r"(ms|s|utc)?|ts|ds|tdat|hour|day|week|month|year"
)
_ITEMS = (f"({_THINGS})(id)?(s|list|seq(uence)?)|\\w*(impressions?|inview|shown|slate)|sequence|basket|cart", *_ITEM)
_LABELS = (r"labels|\w*(clicks|clicked)|clicked\w+|ratings|grades|reference", *_LABEL)
_POSITION = ("(list|slate|display|result|ad|item|shown)?(position|pos|slot|rank)(in(list|feed))?",)
_KINDS = ("(event|action|behaviou?r|interaction|activity)(type|kind|name)?", "type|kind|btag")
# The goals of a shop or a feed, with the furthest first.
_TARGET_KINDS = (
    r"(purchase|buy|bought|order|transaction|checkout|conver(sion|t)|book|pay|sale|subscribe)\w*",
    r"(addto)?(cart|basket|bag)\w*",
    r"(like|fav|save|wish|share)\w*",
    r"click\w*",
)
_SETBACKS = r"refund|cancel|return|remov|delet|fail|abandon|declin|reject|undo|dislike|hate|skip|hide|^un"
_LOOKS = r"\w*(view|impression|click|visit|browse)\w*|pv"
_YES_OR_NO = {"yes", "no", "y", "n", "t", "f"}
_NEEDS = {
    Task.CLICK: ("label",),
    Task.RETRIEVAL: ("user", "item"),
    Task.RANKING: ("label", "group"),
    Task.FORECAST: ("time", "target"),
    Task.TEXT: ("label", "text"),
}


def settle_roles(sample: Sample, given: Roles, task: Task | None) -> tuple[Roles, Task]:
    """Return the roles and the task. What the user has given always stands."""
    taken = {name for name in asdict(given).values() if name}
    for option, name in asdict(given).items():
        if name and not (_has_single_values(sample, name) or (option == "label" and name in sample.types)):
            cause = "which has a list or a record in each row." if name in sample.types else ""
            cause = cause or f"but the columns are {listing(sample.types)}.{suggestion(name, sample.types)}"
            raise RecSparkError(f"--{option} names {name!r}, {cause}")

    def find(patterns: tuple[str, ...], fits: Callable[[str], object] = bool) -> str | None:
        names = (name for name in _named_like(sample, patterns) if name not in taken)
        return next((name for name in names if _has_single_values(sample, name) and fits(name)), None)

    def varies(name: str) -> bool:
        return sample.values(name).nunique() > 1

    text_labels = [name for name in _named_like(sample, _TEXT_LABEL) if name not in taken and varies(name)]
    free_texts = [name for name in find_free_texts(sample) if name not in (given.label, *text_labels)]
    text = given.text or find(_TEXT, free_texts.__contains__) or next(iter(named_pair(sample) or free_texts), None)
    roles = Roles(
        user=given.user or find(_USER, varies),
        item=given.item or find(_ITEM, lambda name: varies(name) and name != text),
        group=given.group or find(_GROUP, lambda name: not sample.values(name).is_unique),
        text=text,
        series=given.series,
        # A few cells that are no numbers are named when the rows are checked.
        target=given.target or find(_TARGET, lambda name: sample.numbers(name, least_share=0.9) is not None),
    )
    may_be_class = text is not None and not (roles.user and roles.item)
    label = given.label or find(_LABEL, lambda name: varies(name) and (may_be_class or is_numeric_label(sample, name)))
    label = label or next(iter(text_labels if may_be_class and not roles.target else ()), None)
    roles = replace(
        roles, label=label, time=given.time or _find_time(sample, taken, by_values=not (label or roles.user))
    )
    if not (roles.target or roles.label or roles.user):
        numeric = [
            name for name in sample.types if name != roles.time and guess_feature(sample, name).kind == "numeric"
        ]
        roles = replace(roles, target=numeric[0] if len(numeric) == 1 else None)

    task = task or _task_of(sample, roles, given)
    if missing := [f"--{role}" for role in _NEEDS[task] if getattr(roles, role) is None]:
        raise RecSparkError(f"--task {task} needs {' and '.join(missing)}, to name one of {listing(sample.types)}.")
    return roles, task


def with_lists_exploded(sample: Sample, given: Roles, separator: str | None) -> tuple[Sample, Roles, bool]:
    """If the items are lists, return a row for each item, the roles that follow, and whether they are sequences."""
    texts = {name: pa.array(sample.texts[name].head(SAMPLED_ROWS), pa.string()) for name in sample.types}
    texts = {name: texts[name] for name in texts if "struct" not in sample.types[name].simpleString()}
    lists = {name: own for name in texts if (own := cell_lists.separator_of(texts[name]))}
    if separator is not None:
        named = [given.item] if given.item else list(_named_like(sample, _ITEMS))[:1]
        lists = (lists if separator else {}) | {name: separator for name in named if separator and name in texts}
    labels = {name: cell_lists.labels_within(texts[name], lists[name]) for name in lists}
    with_labels = [name for name in lists if len(labels[name]) > 1 and labels[name] <= set(range(6))]
    single_items = [name for name in _named_like(sample, _ITEM) if name not in lists]
    item = given.item or next(iter(single_items or with_labels or _named_like(sample, _ITEMS)), None)
    if item is None or item not in lists:
        return sample, given, False

    label = given.label or next((name for name in _named_like(sample, _LABELS) if name != item), None)
    names = [name for name in (item, label, given.time, *_named_like(sample, (_TIME,))) if name in texts]
    found = cell_lists.lists_beside({name: texts[name] for name in names}, item, lists[item], label=label)
    if label and not (found.chosen or label in found.separators):
        # The label is of the whole row, so the list is one of its features.
        return sample, given, False
    if not label and item in with_labels:
        found, label = replace(found, has_labels=True), cell_lists.label_name(item)
    owners = (name for name in _named_like(sample, (*_GROUP, "(impression|request)id") if label else _USER))
    owner = (given.group if label else given.user) or next(owners, cell_lists.row_name(item))
    source = sample.source if owner in sample.types else cell_lists.with_row_numbers(sample.source, name=owner)
    roles = replace(given, item=item, label=label, group=owner) if label else replace(given, item=item, user=owner)
    is_sequence = not label and not re.search("basket|cart", squashed(item))
    return sample_of(cell_lists.exploded(source, found), sample.read_options), roles, is_sequence


def find_position(sample: Sample) -> str | None:
    """Return the column of the place at which a row was shown: whole numbers from 0 or 1."""
    for name in _named_like(sample, _POSITION):
        numbers = sample.numbers(name) if _has_single_values(sample, name) else None
        if numbers is not None and numbers.nunique() > 1 and numbers.min() in (0, 1) and (numbers % 1 == 0).all():
            return name
    return None


def find_kinds(sample: Sample) -> str | None:
    """Return the column that is named as the events' kinds. One named only `type` must have values such as `view`."""

    def has_kinds(name: str) -> bool:
        return any(
            re.fullmatch("|".join([*_TARGET_KINDS, _LOOKS]), squashed(each)) for each in sample.values(name).unique()
        )

    names = [
        name for name in sample.types if _has_single_values(sample, name) and sample.values(name).nunique() <= MAX_KINDS
    ]
    named = [name for name in _named_like(sample, _KINDS[:1]) if name in names]
    return next(
        iter(named or [name for name in _named_like(sample, _KINDS) if name in names and has_kinds(name)]), None
    )


def target_kind(kinds: Sequence[str]) -> tuple[str, bool]:
    """Return the goal among kinds that are in order of rarity, and whether its name shows that it is one."""
    kinds = [kind for kind in kinds if not re.search(_SETBACKS, squashed(kind))] or kinds
    named = (kind for pattern in _TARGET_KINDS for kind in kinds[::-1] if re.fullmatch(pattern, squashed(kind)))
    if target := next(named, None):
        return target, True
    return next((kind for kind in kinds if not re.fullmatch(_LOOKS, squashed(kind))), kinds[0]), False


def find_free_texts(sample: Sample) -> list[str]:
    return [name for name in sample.types if guess_feature(sample, name).reason == FREE_TEXT]


def named_pair(sample: Sample) -> list[str]:
    """Return the two columns that are named as a pair of texts, if there are such. One of them may be short."""
    for pattern in _TEXT_PAIRS:
        names = [name for name in _named_like(sample, (pattern,)) if sample.numbers(name) is None]
        if len(names) == 2 and any(guess_feature(sample, name).reason == FREE_TEXT for name in names):
            return names
    return []


def is_numeric_label(sample: Sample, name: str) -> bool:
    return sample.numbers(name) is not None or set(sample.values(name).str.lower()) <= _YES_OR_NO


def _named_like(sample: Sample, patterns: tuple[str, ...]) -> Iterator[str]:
    return (name for pattern in patterns for name in sample.types if re.fullmatch(pattern, squashed(name)))


def _has_single_values(sample: Sample, name: str) -> bool:
    return isinstance(sample.types.get(name), T.AtomicType)


def _find_time(sample: Sample, taken: set[str], *, by_values: bool) -> str | None:
    """Of the columns that are named, typed or, with `by_values`, written like a time, return the most varied."""
    typed = [name for name, data_type in sample.types.items() if isinstance(data_type, TIME_TYPES)]
    named = [name for name in _named_like(sample, (_TIME,)) if _has_single_values(sample, name)]
    spelled = [name for name in sample.types if by_values and sample.spells_times(name)]
    candidates = [name for name in [*(named or typed), *spelled] if name not in taken and len(sample.values(name))]

    def merit(name: str) -> tuple[bool, bool, int]:
        # The hour of the day or the month of the year is a small number.
        numbers = sample.numbers(name)
        return numbers is None or bool(numbers.median() > 10_000), name in named, sample.values(name).nunique()

    return max(candidates, key=merit, default=None)


def _task_of(sample: Sample, roles: Roles, given: Roles) -> Task:
    has_user_and_item = bool(roles.user and roles.item)
    has_label = roles.label not in (None, roles.target) or (roles.label and sample.values(roles.label).nunique() == 2)
    if given.series or given.target:
        return Task.FORECAST
    if roles.label and roles.group:
        return Task.RANKING
    is_mostly_text = len(sample.types) <= 6 or roles.text in named_pair(sample)
    if given.text or (roles.label and roles.text and not has_user_and_item and is_mostly_text):
        return Task.TEXT
    if roles.time and roles.target and not has_label and not has_user_and_item:
        return Task.FORECAST
    if roles.label:
        return Task.CLICK if is_numeric_label(sample, roles.label) else Task.TEXT
    if has_user_and_item:
        return Task.RETRIEVAL
    raise RecSparkError(_advice(sample))


def _advice(sample: Sample) -> str:
    lists = [name for name in _named_like(sample, _USER + _ITEM) if not _has_single_values(sample, name)]
    if lists:
        return f"{lists[0]} has a list in each row, and a config needs a row for each user and item. Explode the list."
    advice = (
        f"None of {listing(sample.types)} reads as a label, as a user and an item, or as a time and a target. "
        "Name them with --label, with --user and --item, or with --time and --target."
    )
    if sample.source.is_delimited:
        advice += " If the file has no header, name its columns with --set 'data.columns=[userId, itemId, rating]'."
    return advice
