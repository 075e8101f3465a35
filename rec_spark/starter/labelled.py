"""Draft the config of a recommender or of a text classifier."""

import re
from typing import Any

from pyspark.sql import functions as F

from rec_spark.errors import RecSparkError, listing
from rec_spark.features.event_kinds import MAX_KINDS
from rec_spark.lake.columns import column
from rec_spark.lake.tables import quoted, sql_name
from rec_spark.starter.choices import Roles, Task
from rec_spark.starter.columns import FREE_TEXT, Guess, guess_feature, squashed
from rec_spark.starter.draft import Draft
from rec_spark.starter.roles import (
    find_free_texts,
    find_kinds,
    find_position,
    is_numeric_label,
    named_pair,
    target_kind,
)
from rec_spark.starter.sample import Sample
from rec_spark.terminal import warn
from rec_spark.text.labels import MEANINGS, detect_label

# With fewer distinct times than this, a tenth of the rows cannot be held out twice.
_FEWEST_TIMES = 10
# Above this share of events in which a user has an item again, repeats are a habit and not a fault of the log.
_REPEAT_SHARE = 0.02
# The sample of a log that is sorted by time spans too few days for anything to repeat.
_ROWS_FOR_REPEATS = 5_000_000
_MOST_CLASSES = 1000
# Whole numbers with more values than a scale from 0 to 10 has are a score, if they are named as one.
_MOST_GRADES = 11


def draft_text_classifier(draft: Draft, sample: Sample, roles: Roles, given: Roles) -> None:
    label, text = str(roles.label), str(roles.text)
    _draft_text_label(draft, sample, label)
    time = _draft_split(draft, sample, roles.time)
    free_texts = [] if given.text else [name for name in find_free_texts(sample) if name != label]
    texts = next((pair for pair in (named_pair(sample), free_texts) if len(pair) == 2 and text in pair), [text])
    holders = f"{text} holds the text" if len(texts) == 1 else f"{' and '.join(texts)} are read as a pair of texts"
    draft.set("features", f"{holders}.", text=texts)
    others = [name for name in sample.types if name not in (label, *texts, time)]
    draft.leave_out("features", dict.fromkeys(others, "the model reads only one text or a pair"))
    reason = "There are texts with labels. `pretrained` can be any Hugging Face model, or a local folder."
    draft.set("model", reason, type="text_classifier", pretrained="google-bert/bert-base-cased")


def _draft_text_label(draft: Draft, sample: Sample, label: str) -> None:
    cells = sample.values(label).value_counts()
    try:
        task = detect_label(list(cells.index), label, task=None, decimal=sample.read_options.get("decimal")).task
    except RecSparkError as error:
        # `init` has no option that would settle this, so `prepare` asks again.
        warn(str(error))
        draft.set("label", str(error), column=label)
        return
    is_named_as_score = re.search("score|rating|similarity|relatedness", squashed(label))
    if task == "multiclass" and is_named_as_score and len(cells) > _MOST_GRADES and sample.numbers(label) is not None:
        task = "regression"
    if task == "multiclass" and (not 2 <= len(cells) <= _MOST_CLASSES or cells.iloc[1] < 2):
        raise RecSparkError(f"{label} has {len(cells):,} values, which do not look like classes. Name another --label.")
    if task != "multilabel":
        _keep_rows_with(draft, sample, label, is_number=task == "regression")
    keys = {} if task == "multiclass" else {"task": task}
    draft.set("label", f"{label} holds {MEANINGS[task]}.", column=label, **keys)


def draft_recommender(draft: Draft, sample: Sample, roles: Roles, task: Task) -> None:
    label = None if task == Task.RETRIEVAL else str(roles.label)
    group = roles.group if task == Task.RANKING else None
    if label:
        _draft_label(draft, sample, label, group)
    time = _draft_split(draft, sample, roles.time)

    position = find_position(sample) if label else None
    if position:
        _keep_rows_with(draft, sample, position, is_number=True)
        draft.set(
            "label",
            f"{position} is where a row was shown. Its effect is learned, and left out of scores.",
            position=position,
        )
    kinds = None if label else _draft_kinds(draft, sample)

    user_and_item = [name for name in (roles.user, roles.item) if name and name != group]
    # The baselines and the row key take the first two ids for the user and the item.
    names = [name for name in (*user_and_item, *sample.types) if name not in (label, group, time, position, kinds)]
    guesses = {name: guess_feature(sample, name) for name in names}
    is_review_dump = len(user_and_item) == 2 and any(_is_review(name, guess) for name, guess in guesses.items())
    for name, guess in guesses.items():
        if name in user_and_item:
            guesses[name] = Guess("categorical")
        elif guess.kind and not label:
            guesses[name] = Guess(None, "a fact of the event, perhaps, and not of the user or the item")
        elif guess.kind and is_review_dump:
            guesses[name] = Guess(None, "part of the review")
    features = _draft_features(draft, guesses)

    draft.set("model", "It tries a network and the simple models, and blends them.", type="auto")
    if group:
        draft.set("model", f"The rows of each {group} form a list, which the model learns to order.", loss="listnet")
    elif len(user_and_item) == 2 and features == set(user_and_item):
        reason = f"{roles.user} is the user and {roles.item} the item, so `rec-spark recommend` works too."
        draft.set("model", reason, query=[roles.user], candidate=[roles.item])
    if not label:
        draft.set("model", "There is no label, so each row counts as a positive.", loss="softmax")
        for name in user_and_item:
            _keep_rows_with(draft, sample, name, is_number=False)
        _leave_out_returns(draft, sample)
    if "query" in draft.sections["model"]:
        _draft_repeats(draft, sample, user_and_item)


def draft_sequence_model(draft: Draft, sample: Sample, user: str, item: str, time: str | None) -> None:
    if time:
        draft.set("data", f"{time} is each row's time.", time=time)
    if not (time and _has_many_times(sample, time)):
        draft.set("split", f"The last items of each {user} are held out.", method="last_n")
    reason = f"Each list in {item} is read as the events of its {user}, in order."
    draft.set("features", reason, categorical=[item], history={"column": item, "by": user})
    others = [name for name in sample.types if name not in (user, item, time)]
    draft.leave_out("features", dict.fromkeys(others, "a sequence model reads only the history"))
    draft.set("model", "It predicts the next item from the earlier ones.", type="sasrec")
    _draft_repeats(draft, sample, [user, item])


def _draft_kinds(draft: Draft, sample: Sample) -> str | None:
    """Return the column of the events' kinds, if there is one."""
    if (name := find_kinds(sample)) is None:
        return None
    text = F.lower(F.trim(column(name).cast("string")))
    # The first rows of a log may have no purchase.
    counted = sample.readable.limit(_ROWS_FOR_REPEATS).groupBy(text.alias("kind")).count().dropna()
    counts = dict(map(tuple, counted.orderBy("count", "kind").limit(MAX_KINDS + 1).collect()))
    if not 2 <= len(counts) <= MAX_KINDS:
        return None
    target, is_named = target_kind(list(counts))
    _keep_rows_with(draft, sample, name, is_number=False)
    reason = f"{name} has the kinds {listing(counts)}. All feed the past, and only {target} counts as a success."
    reason += "" if is_named else " It is the rarest. If another is the goal, name that."
    draft.set("data", reason, events={"column": name, "target": target})
    return name


def _leave_out_returns(draft: Draft, sample: Sample) -> None:
    for name in (name for name in sample.types if re.fullmatch(r"\w*(quantity|qty|units)(sold)?", squashed(name))):
        if sample.numbers(name) is None:
            continue
        # SQL cannot compare text that has a decimal mark with 0.
        is_plain = sample.types[name].typeName() != "string" or sample.values(name).str.fullmatch(r"-?\d+").all()
        condition = f"{sql_name(name)} > 0" if is_plain else f"{sql_name(name)} NOT RLIKE '^ *[-(]'"
        is_negative = column(name).cast("string").rlike(r"^ *[-(]")
        counts = F.count_if(is_negative), F.count_if(~F.coalesce(F.expr(condition), F.lit(False)))
        returns, left_out = sample.readable.agg(*counts).collect()[0]
        if returns:
            reason = f"{returns:,} rows have a negative {name}, as returns do. This leaves out {left_out:,} rows."
            draft.keep_rows(condition, reason)


def _is_review(name: str, guess: Guess) -> bool:
    return guess.reason == FREE_TEXT and bool(re.search("review|text|summary|comment", squashed(name)))


def _draft_label(draft: Draft, sample: Sample, label: str, group: str | None) -> None:
    if not is_numeric_label(sample, label) or sample.values(label).nunique() < 2:
        raise RecSparkError(f"{label} must hold at least two numbers to be a label. Name another --label.")
    _keep_rows_with(draft, sample, label, is_number=True)
    numbers = sample.numbers(label)
    values = {0, 1} if numbers is None else set(numbers)
    if group:
        _keep_rows_with(draft, sample, group, is_number=False)
        if sample.texts.groupby(group)[label].nunique().max() < 2 or not 0 <= min(values) <= max(values) <= 100:
            raise RecSparkError(f"To rank, {label} must hold grades from 0 to 100 that differ within a {group}.")
        draft.set("label", f"{label} is the grade of a row within its {group}.", column=label, group=group)
    elif values == {0, 1}:
        draft.set("label", f"The model predicts {label}.", column=label)
    elif len(values) == 2:
        draft.set("label", f"The higher value of {label} counts as 1.", column=label, binarize=float(max(values)))
    elif numbers is not None:
        threshold = float(numbers[numbers >= numbers.mean()].min())
        reason = f"{label} counts as 1 from {threshold:g} up, since its mean is {numbers.mean():.3g}."
        draft.set("label", reason, column=label, binarize=threshold)


def _keep_rows_with(draft: Draft, sample: Sample, name: str, *, is_number: bool) -> None:
    numbers = sample.numbers(name) if is_number else None
    if missing := len(sample.texts) - len(sample.values(name) if numbers is None else numbers):
        share = missing / len(sample.texts)
        draft.keep_rows(f"{quoted(name)} IS NOT NULL", f"The {share:.1%} of the rows with no {name} are left out.")


def _draft_split(draft: Draft, sample: Sample, time: str | None) -> str | None:
    """Split by time if the column allows it. Return the column if it is a time, and so no feature."""
    if time is None:
        draft.set(
            "split", "No column reads as a time. If one is, name it with --time, and split by it.", method="random"
        )
        return None
    try:
        times, form = sample.times(time)
    except RecSparkError as error:
        draft.set("split", f"The split is random, since {error}", method="random")
        return time
    is_small = form.unit == "s" and not form.is_unit_declared and times.max().year == 1970
    if is_small and squashed(time) not in ("timestamp", "ts"):
        reason = f"{time} has small numbers. If they count from one start, add --set data.time_unit=s, or d for days."
        draft.set("split", reason, method="random")
        return None
    if times.count() < len(sample.values(time)):
        reason = f"Not every {time} can be read as a time. To split by it, add --set data.time_format=PATTERN."
    elif not _has_many_times(sample, time):
        reason = f"{time} has too few values to split by."
    else:
        _keep_rows_with(draft, sample, time, is_number=False)
        draft.set("data", f"{time} is each row's time, read as {form.description}.", time=time)
        draft.set("data", "The model will be used on later rows, so it is measured on the latest.")
        return time
    draft.set("split", reason, method="random")
    return time


def _has_many_times(sample: Sample, time: str) -> bool:
    if sample.values(time).nunique() >= _FEWEST_TIMES or sample.is_whole:
        return sample.values(time).nunique() >= _FEWEST_TIMES
    # The first rows of a sorted log may all be of one day.
    return sample.source.frame.select(column(time)).distinct().limit(_FEWEST_TIMES).count() == _FEWEST_TIMES


def _draft_features(draft: Draft, guesses: dict[str, Guess]) -> set[str]:
    features: dict[str, list[Any]] = {}
    for name, guess in guesses.items():
        if guess.kind:
            entry = name if guess.separator == "|" else {"column": name, "separator": guess.separator}
            features.setdefault(guess.kind, []).append(entry)
    if not features:
        reasons = "; ".join(f"{name} is {guess.reason}" for name, guess in guesses.items()) or "there is no other"
        raise RecSparkError(f"No column can be a feature: {reasons}.")
    draft.set("features", "Keep only the features that are known at the moment of scoring.", **features)
    draft.leave_out("features", {name: guess.reason for name, guess in guesses.items() if not guess.kind})
    return {name for name, guess in guesses.items() if guess.kind}


def _draft_repeats(draft: Draft, sample: Sample, user_and_item: list[str]) -> None:
    """A row that repeats its time too is a duplicate, or another line of the same order."""
    time = draft.sections["data"].get("time")
    event_time = column(time) if time else F.monotonically_increasing_id()
    rows = sample.readable.where(draft.sections["data"].get("where", "true"))
    if kinds := draft.sections["data"].get("events"):
        rows = rows.where(F.lower(F.trim(column(kinds["column"]).cast("string"))) == kinds["target"])
    rows = rows.select(*map(column, user_and_item), event_time).toDF("user", "item", "time")
    events = rows.dropna().limit(_ROWS_FOR_REPEATS).groupBy("user", "item").agg(F.count_distinct("time").alias("count"))
    event_count, pair_count = events.agg(F.sum("count"), F.count("*")).collect()[0]
    share = 1 - pair_count / event_count if event_count else 0
    found = f"In {share:.1%} of the events a user has an item again"
    if share > _REPEAT_SHARE:
        draft.set("data", f"{found}, so it may be recommended.", repeats=True)
    else:
        draft.set("data", f"{found}, so it is not recommended. If it should be, set `repeats: true`.")
