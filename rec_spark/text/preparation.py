"""Find the task in the training split, store the tokenizer, and write the tokenized rows as the encoded table."""

import math
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.data import SPLITS
from rec_spark.config.text import TextConfig
from rec_spark.datasets.splitting import SplitRows
from rec_spark.errors import RecSparkError, listing
from rec_spark.features.encoder import columns_of
from rec_spark.lake import encoded_table
from rec_spark.lake.arrow import with_positional_names
from rec_spark.lake.columns import column
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.lake.tasks import ArrowRows
from rec_spark.past.weights import normalized_weight
from rec_spark.readers.packing import pack
from rec_spark.tasks.task import LABEL, WEIGHT
from rec_spark.terminal import say, warn
from rec_spark.text.labels import MEANINGS, cell_text, detect_label, label_values
from rec_spark.text.pretrained import write_spec
from rec_spark.text.tasks import Classes, LabelSpec, TextTask, task_of
from rec_spark.text.tokens import SEGMENTS, TOKENS, shared_tokenizer
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import FeatureReport, PreparedData

MAX_CLASSES = 10_000
LABEL_VALUE = "_rec_spark_label_value"
_QUANTILES = 128
_TYPES = {TOKENS: "binary", SEGMENTS: "binary", LABEL: "binary", WEIGHT: "float"}


class _SplitCounts(NamedTuple):
    split_name: str
    row_count: int
    labelled_count: int
    unreadable_example: str | None
    is_usable: bool
    """False for a split that is in effect unlabelled, and so can measure nothing."""
    unknown_count: int
    """How many rows have a class that the training split lacks."""
    unknown_example: str | None
    blank_counts: list[int]
    """For each text column, how many rows have null or blank text."""


def prepare(
    context: Context,
    config: TextConfig,
    rows: SplitRows,
    *,
    row_count: int,
    folder: str,
    label: LabelSpec | None = None,
) -> PreparedData:
    """Write the encoded table, and store the tokenizer in `folder`. An estimate is enough for `row_count`.

    A refit gives the `label` of the model that it repeats.
    """
    label = label or _detected_label(config, rows.in_split("train"))
    frame = with_labels(config, rows.frame, label)
    labelled = frame.where(F.col(LABEL_VALUE).isNotNull())
    training = labelled.where(F.col(SPLIT) == "train")
    weight = normalized_weight(config.label, training)
    if label.task == "regression":
        class_weights, label = {}, _with_distribution(config, label, training, weight)
    else:
        class_weights = _class_weights(config, label, training, weight)
    task = task_of(_typed_classes(sorted(class_weights)), label)
    counts = _count_by_split(config, frame, task)
    _check_unlabelled(config, label, counts)
    split_sizes = _usable_split_sizes(config, counts)
    if label.task == "multilabel":
        say(f"The classes are {listing(task.output_names)}.")
    write_spec(config.model, tuple(config.features.text), task, folder=folder, cache=context.cache)

    usable_rows = labelled.where(F.col(SPLIT).isin([name for name in SPLITS if split_sizes[name]]))
    encoded = _tokenize(config, usable_rows, task, weight=weight, folder=folder)
    values_per_cell = config.model.max_length / 2 + task.target_width / 12
    table = encoded_table.write_encoded(
        encoded, _TYPES, context.table_to_write("encoded"), rows=row_count, values_per_cell=values_per_cell
    )
    return PreparedData(
        table=table,
        rows=split_sizes,
        split=rows.parameters,
        # The weights have a mean of 1.
        class_shares=tuple(class_weights[str(name)] / split_sizes["train"] for name in task.classes),
        report=_report(config, counts),
    )


def with_labels(config: TextConfig, frame: DataFrame, label: LabelSpec) -> DataFrame:
    return frame.withColumn(LABEL_VALUE, label_values(frame, str(config.label.column), label))


def rows_to_refit_on(config: TextConfig, rows: SplitRows, task: TextTask, split_names: list[str]) -> SplitRows:
    """Make training rows of these splits' rows. None adds a class to the model, since it may be a placeholder."""
    frame = with_labels(config, rows.in_split(*split_names), task.label)
    kept = frame.where(F.col(LABEL_VALUE).isNotNull() & (F.array_size(_unknown_classes(task)) == 0))
    return rows.with_frame(kept.drop(LABEL_VALUE).withColumn(SPLIT, F.lit("train")))


def _detected_label(config: TextConfig, training: DataFrame) -> LabelSpec:
    name, declared = str(config.label.column), config.label.task
    counted = training.groupBy(cell_text(training, name).alias("cell")).count().dropna()
    cells = [row.cell for row in counted.orderBy(F.desc("count"), "cell").take(MAX_CLASSES)]
    label = detect_label(cells, name, task=declared, decimal=config.data.decimal)
    if label.task != (declared or "multiclass"):
        say(f"{name} holds {MEANINGS[label.task]}. To take each cell for one class, set `label.task: multiclass`.")
    return label


def _class_names(label: LabelSpec) -> Column:
    """Return each row's classes as an array, which is empty for a regression."""
    if label.task == "multilabel":
        return F.col(LABEL_VALUE)
    names = F.array(F.col(LABEL_VALUE) if label.task == "multiclass" else F.lit(None).cast("string"))
    return F.filter(names, lambda name: name.isNotNull())


def _unknown_classes(task: TextTask) -> Column:
    return F.filter(_class_names(task.label), lambda name: ~name.isin(task.output_names))


def _class_weights(config: TextConfig, label: LabelSpec, training: DataFrame, weight: Column) -> dict[str, float]:
    """Sum the weight of each class's training rows, and refuse too few classes or too many."""
    exploded = training.select(F.explode(_class_names(label)).alias("name"), weight.alias("weight"))
    class_weights = dict(map(tuple, exploded.groupBy("name").sum("weight").take(MAX_CLASSES + 1)))
    fewest = 2 if label.task == "multiclass" else 1
    if sum(total > 0 for total in class_weights.values()) < fewest or len(class_weights) > MAX_CLASSES:
        condition = " whose weight is above 0" if config.label.weight else ""
        advice = " If it holds numbers, set `label.task: regression`." if len(class_weights) > MAX_CLASSES else ""
        raise RecSparkError(
            f"{config.label.column} must have from {fewest} to {MAX_CLASSES:,} classes in the training rows{condition}."
            + advice
        )
    return class_weights


def _with_distribution(config: TextConfig, label: LabelSpec, training: DataFrame, weight: Column) -> LabelSpec:
    value = F.col(LABEL_VALUE)
    quantiles = F.percentile_approx(value, np.linspace(0, 1, _QUANTILES + 1).tolist())
    mean, deviation, values = training.agg(F.avg(value * weight), F.stddev_pop(value), quantiles).collect()[0]
    if not deviation:
        raise RecSparkError(f"{config.label.column} must have at least two different numbers in the training rows.")
    return label.model_copy(update={"mean": mean, "deviation": deviation, "quantiles": tuple(values)})


def _typed_classes(class_names: list[str]) -> Classes:
    """Return the classes as sorted integers if every name is one that fits in 64 bits, and otherwise as they are."""
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name) for name in class_names):
        return tuple(sorted(map(int, class_names)))
    return tuple(class_names)


def _count_by_split(config: TextConfig, frame: DataFrame, task: TextTask) -> list[_SplitCounts]:
    value, unknown = F.col(LABEL_VALUE), _unknown_classes(task)
    if quantiles := task.label.quantiles:
        # One number that is outside the training range, such as -1, is a placeholder.
        is_usable = (F.min(value) < F.max(value)) | F.min(value).between(quantiles[0], quantiles[-1])
    else:
        is_usable = F.bool_or(F.array_size(unknown) < F.array_size(_class_names(task.label)))
    texts = [F.coalesce(F.trim(column(name).cast("string")), F.lit("")) for name in config.features.text]
    totals = frame.groupBy(SPLIT).agg(
        F.count("*"),
        F.count(value),
        F.min(F.when(value.isNull(), cell_text(frame, str(config.label.column)))),
        F.coalesce(is_usable, F.lit(False)),
        F.count(F.array_min(unknown)),
        F.min(F.array_min(unknown)),
        F.array(*(F.count_if(text == "") for text in texts)),
    )
    return [_SplitCounts(*row) for row in totals.collect()]


def _check_unlabelled(config: TextConfig, label: LabelSpec, counts: list[_SplitCounts]) -> None:
    """Hold the rows that have no label to `data.max_rejected`. `ingest` cannot, since it does not know the task."""
    used = [split for split in counts if split.is_usable]
    row_count = sum(split.row_count for split in used)
    if not (unlabelled := row_count - sum(split.labelled_count for split in used)):
        return
    example = next((split.unreadable_example for split in used if split.unreadable_example), None)
    fault = (
        f"a {config.label.column} that is no number, such as {example!r}" if example else f"no {config.label.column}"
    )
    found = f"{unlabelled:,} of the {row_count:,} rows have {fault}."
    if unlabelled <= config.data.max_rejected * row_count:
        warn(f"{found} They are left out.")
        return
    advice = (
        f"To leave them out, set `data.max_rejected: {min(math.floor(100 * unlabelled / row_count + 1), 100) / 100}`."
    )
    if example:
        advice += " If the cells are classes, set `label.task: multiclass`."
    elif label.task == "multiclass":
        advice += " If such a row is of no class, set `label.task: multilabel`."
    raise RecSparkError(f"{found} {advice}")


def _usable_split_sizes(config: TextConfig, counts: list[_SplitCounts]) -> dict[str, int]:
    """Return each split's number of rows, or 0 if it cannot be used. Warn about labels that training lacks."""
    sizes = dict.fromkeys(SPLITS, 0)
    for split in counts:
        if split.is_usable:
            sizes[split.split_name] = split.labelled_count
        effect = "They count as wrong." if split.is_usable else f"So the {split.split_name} split is not used."
        if split.unknown_count:
            warn(
                f"{split.unknown_count:,} {split.split_name} rows have a {config.label.column} that training lacks, "
                f"such as {split.unknown_example}. {effect}"
            )
        elif not split.is_usable:
            warn(f"No {split.split_name} row has a {config.label.column} like those of training. {effect}")
    return sizes


def _tokenize(config: TextConfig, frame: DataFrame, task: TextTask, *, weight: Column, folder: str) -> ArrowRows:
    text_columns, seed = list(config.features.text), config.split.seed

    def tokenize(batch: pa.RecordBatch) -> pa.RecordBatch:
        tokens, segments, lengths = shared_tokenizer(folder).encode(columns_of(batch, text_columns))
        labels, weights, split_names, row_hashes = batch.columns[len(text_columns) :]
        targets = pack(task.targets(labels).ravel(), np.full(len(labels), task.target_width))
        arrays = [pack(tokens, lengths), pack(segments, lengths), targets, weights]
        return encoded_table.with_sort_keys(
            dict(zip(_TYPES, arrays, strict=True)), split_names, row_hashes, None, seed=seed
        )

    inputs: list[Column | str] = [*text_columns, LABEL_VALUE, weight.cast("float"), SPLIT, ROW_HASH]
    return ArrowRows.of_frame(with_positional_names(frame, inputs)).each(tokenize)


def _report(config: TextConfig, counts: list[_SplitCounts]) -> tuple[FeatureReport, ...]:
    row_count = sum(split.row_count for split in counts)
    shares = np.sum([split.blank_counts for split in counts], axis=0) / row_count
    return tuple(
        FeatureReport(name=name, kind="text", null_share=share)
        for name, share in zip(config.features.text, shares, strict=True)
    )
