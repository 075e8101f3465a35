"""Find the classes in the training split, store the tokenizer, and write the tokenized rows as the encoded table."""

import re
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.data import SPLITS
from rec_spark.config.text import TextConfig
from rec_spark.datasets.splitting import SplitRows
from rec_spark.errors import RecSparkError
from rec_spark.features.encoder import columns_of
from rec_spark.lake import encoded_table
from rec_spark.lake.arrow import with_positional_names
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.lake.tasks import ArrowRows
from rec_spark.past.weights import normalized_weight
from rec_spark.readers.packing import pack
from rec_spark.tasks.task import LABEL, WEIGHT
from rec_spark.terminal import warn
from rec_spark.text.metrics import UNKNOWN_CLASS
from rec_spark.text.pretrained import write_spec
from rec_spark.text.tokens import SEGMENTS, TOKENS, Classes, shared_tokenizer
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import FeatureReport, PreparedData

MAX_CLASSES = 10_000
_TYPES = {TOKENS: "binary", SEGMENTS: "binary", LABEL: "int", WEIGHT: "float"}


class _SplitCounts(NamedTuple):
    split_name: str
    row_count: int
    unknown_count: int
    """How many rows have a label that the training split lacks."""
    unknown_example: str | None
    blank_counts: dict[str, int]
    """For each text column, how many rows have null or blank text."""


def prepare(context: Context, config: TextConfig, rows: SplitRows, *, row_count: int, folder: str) -> PreparedData:
    """Write the encoded table, and store the tokenizer in `folder`. An estimate is enough for `row_count`."""
    training = rows.in_split("train")
    weight = normalized_weight(config.label, training)
    class_weights = _class_weights(config, training, weight)
    class_names = sorted(class_weights)
    counts = _count_by_split(config, rows.frame, class_names)
    split_sizes = _usable_split_sizes(config, counts)
    classes = _typed_classes(class_names)
    write_spec(config.model, tuple(config.features.text), classes, folder=folder, cache=context.cache)

    usable_rows = rows.in_split(*(split_name for split_name in SPLITS if split_sizes[split_name]))
    encoded = _tokenize(config, usable_rows, classes, weight=weight, folder=folder)
    table = encoded_table.write_encoded(
        encoded, _TYPES, context.table_to_write("encoded"), rows=row_count, values_per_cell=config.model.max_length / 2
    )
    total_weight = sum(class_weights.values())
    return PreparedData(
        table=table,
        rows=split_sizes,
        split=rows.parameters,
        class_shares=tuple(class_weights[str(label)] / total_weight for label in classes),
        report=_report(config, counts),
    )


def label_text(config: TextConfig, frame: DataFrame) -> Column:
    """Return the label as text, which is how classes are compared."""
    return as_text(frame, str(config.label.column))


def class_indices(labels: pa.Array, classes: Classes) -> pa.Array:
    """Return the index in `classes` of each label's text, or `UNKNOWN_CLASS`."""
    return pc.index_in(labels, pa.array(map(str, classes))).fill_null(UNKNOWN_CLASS)


def _class_weights(config: TextConfig, training: DataFrame, weight: Column) -> dict[str, float]:
    """Sum the weight of each class's training rows, and refuse too few classes or too many."""
    by_class = training.groupBy(label_text(config, training)).agg(F.sum(weight)).limit(MAX_CLASSES + 1)
    class_weights = dict(map(tuple, by_class.collect()))
    weighted_class_count = sum(total > 0 for total in class_weights.values())
    if weighted_class_count < 2 or len(class_weights) > MAX_CLASSES:
        condition = " whose weight is above 0" if config.label.weight else ""
        raise RecSparkError(
            f"{config.label.column} must have from 2 to {MAX_CLASSES:,} classes in the training rows{condition}."
        )
    return class_weights


def _typed_classes(class_names: list[str]) -> Classes:
    """Return the classes as sorted integers if every name is one that fits in 64 bits, and otherwise as they are."""
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name) for name in class_names):
        return tuple(sorted(map(int, class_names)))
    return tuple(class_names)


def _count_by_split(config: TextConfig, frame: DataFrame, class_names: list[str]) -> list[_SplitCounts]:
    text_columns = config.features.text
    label = label_text(config, frame)
    unknown_label = F.when(~label.isin(class_names), label)
    blanks = [F.count_if(F.coalesce(F.trim(column(name).cast("string")), F.lit("")) == "") for name in text_columns]
    totals = frame.groupBy(SPLIT).agg(F.count("*"), F.count(unknown_label), F.min(unknown_label), *blanks)
    return [
        _SplitCounts(split_name, row_count, unknown_count, example, dict(zip(text_columns, blank_counts, strict=True)))
        for split_name, row_count, unknown_count, example, *blank_counts in totals.collect()
    ]


def _usable_split_sizes(config: TextConfig, counts: list[_SplitCounts]) -> dict[str, int]:
    """Return each split's number of rows, or 0 if it cannot be used. Warn about labels that training lacks."""
    sizes = dict.fromkeys(SPLITS, 0)
    for split in counts:
        # A split with none of the model's classes is in effect unlabelled, so it can measure nothing.
        is_usable = split.unknown_count < split.row_count
        if is_usable:
            sizes[split.split_name] = split.row_count
        if split.unknown_count:
            effect = "They count as wrong." if is_usable else f"So the {split.split_name} split is not used."
            warn(
                f"{split.unknown_count:,} {split.split_name} rows have a {config.label.column} that training lacks, "
                f"such as {split.unknown_example}. {effect}"
            )
    return sizes


def _tokenize(config: TextConfig, frame: DataFrame, classes: Classes, *, weight: Column, folder: str) -> ArrowRows:
    text_columns, seed = list(config.features.text), config.split.seed

    def tokenize(batch: pa.RecordBatch) -> pa.RecordBatch:
        tokens, segments, lengths = shared_tokenizer(folder).encode(columns_of(batch, text_columns))
        labels, weights, split_names, row_hashes = batch.columns[len(text_columns) :]
        arrays = [pack(tokens, lengths), pack(segments, lengths), class_indices(labels, classes), weights]
        return encoded_table.with_sort_keys(
            dict(zip(_TYPES, arrays, strict=True)), split_names, row_hashes, None, seed=seed
        )

    inputs: list[Column | str] = [*text_columns, label_text(config, frame), weight.cast("float"), SPLIT, ROW_HASH]
    return ArrowRows.of_frame(with_positional_names(frame, inputs)).each(tokenize)


def _report(config: TextConfig, counts: list[_SplitCounts]) -> tuple[FeatureReport, ...]:
    row_count = sum(split.row_count for split in counts)
    return tuple(
        FeatureReport(name=name, kind="text", null_share=sum(split.blank_counts[name] for split in counts) / row_count)
        for name in config.features.text
    )
