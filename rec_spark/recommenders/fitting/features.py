"""Fitting the features on the training split: vocabularies, numeric scaling and bucket boundaries."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.features import Categorical, Features, Numeric
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import FILE_NAME, FittedFeatures, IdFeature
from rec_spark.features.moments import Moments, bounds, fit_numeric
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.lake.columns import column
from rec_spark.lake.tasks import ArrowRows, batch_of, named_columns
from rec_spark.recommenders.fitting.id_frequencies import IdFrequencies, count_ids
from rec_spark.recommenders.fitting.numbering import write_vocabulary

# The vocabulary is written in shards, and a task holds a whole shard in memory while it writes it.
KEYS_PER_SHARD = 1_000_000
# Indices are 32-bit integers.
_MAX_TABLE_ROWS = 2**31 - 1
_NEVER_ENOUGH = 2**62
# A constant column that stands in for a label which is absent, or may be null.
_ONE = "_rec_spark_one"


def fit_features(
    rows: DataFrame,
    features: Features,
    *,
    label: str | None,
    min_count: int,
    max_rows: int,
    folder: str,
    scratch: str,
    parent_folder: str | None = None,
    verbatim: Collection[str] = (),
    skipped: Collection[int] = (),
    in_tasks: Callable[[list[str]], ArrowRows] | None = None,
) -> tuple[FittedFeatures, Moments]:
    """Fit the ids and the numbers on `rows`, and store them in `folder`. Return them, and the label's moments.

    `max_rows` is a bound on the number of rows, by which the work is divided. `in_tasks` reads the same rows' columns
    without the JVM.
    For a warm start, the features in `parent_folder` keep their indices, scaling and buckets, and only gain new ids.
    In the `verbatim` columns, "1.0" and "1" are different ids. The features at the positions `skipped` gain no ids.
    """
    parent = FittedFeatures.read(storage.join(parent_folder, FILE_NAME)) if parent_folder else None

    entries = features.id_entries
    declared = [IdFeature.declared_by(entry, verbatim=verbatim) for entry in entries]

    def columns(names: list[str]) -> ArrowRows:
        read = [name for name in names if name != _ONE]
        given = in_tasks(read) if in_tasks else ArrowRows.of_frame(rows, {name: name for name in read})
        return given.each(lambda batch: batch_of({**named_columns(batch), _ONE: np.ones(batch.num_rows)}))

    counts = count_ids(
        columns,
        declared,
        # The label is measured in the same pass, as one more numeric column.
        [*features.numeric, Numeric(column=label or _ONE, log=False)],
        min_counts=[
            _NEVER_ENOUGH if index in skipped else entry.min_count or min_count for index, entry in enumerate(entries)
        ],
        scratch=scratch,
        max_rows=max_rows,
        parent_folder=parent_folder,
        min_bucket_bits=parent.part_bits if parent else 0,
    )
    *numeric_statistics, label_statistics = counts.statistics
    row_count = int(label_statistics.plain.rows)
    if not row_count:
        raise RecSparkError("No rows are left to train on. Check `split`, data.where and data.sample.")

    first_free_indices = [parent.ids[index].rows if parent else FIRST_INDEX for index in range(len(entries))]
    ids = _sized_id_features(entries, declared, counts, first_free_indices, row_count=row_count)
    numeric = [
        fit_numeric(entry, statistics, rows=row_count)
        for entry, statistics in zip(features.numeric, numeric_statistics, strict=True)
    ]

    vocabulary_size = sum(feature.rows - FIRST_INDEX for feature in ids if not feature.hashed)
    part_bits = min(math.ceil(math.log2(max(vocabulary_size / KEYS_PER_SHARD, 1))), counts.bucket_bits)
    shard_numbers = []
    if vocabulary_size:
        shard_numbers = write_vocabulary(
            counts,
            first_free_indices=first_free_indices,
            table_sizes=[feature.rows for feature in ids],
            column_counts=[len(feature.columns) for feature in ids],
            part_bits=part_bits,
            folder=folder,
            parent_folder=parent_folder,
        )

    null_shares = {feature.name: feature.null_share for feature in numeric}
    if parent:
        numeric = [feature.model_copy(update={"null_share": null_shares[feature.name]}) for feature in parent.numeric]
        for feature in parent.ids:
            if feature.kind == "buckets":
                ids.append(feature.model_copy(update={"null_share": null_shares[feature.name]}))
    else:
        ids += _bucket_features(rows, [entry for entry in features.numeric if entry.buckets], null_shares)
    fitted = FittedFeatures(ids=tuple(ids), numeric=tuple(numeric), part_bits=part_bits, parts=tuple(shard_numbers))
    fitted.write(storage.join(folder, FILE_NAME))
    return fitted, label_statistics.plain


def _sized_id_features(
    entries: Sequence[Categorical],
    unsized: Sequence[IdFeature],
    counts: IdFrequencies,
    first_free_indices: Sequence[int],
    *,
    row_count: int,
) -> list[IdFeature]:
    """Return each entry's feature, with the size of its embedding table and its share of nulls."""
    features = []
    for index, (entry, declared, first_free) in enumerate(zip(entries, unsized, first_free_indices, strict=True)):
        table_rows = first_free + counts.sizes[index]
        if declared.hashed:
            table_rows = declared.rows
        elif entry.max_size:
            # A warm start keeps all the parent's ids, even if `max_size` has since been lowered.
            table_rows = max(min(table_rows, declared.rows), first_free)
        if table_rows > _MAX_TABLE_ROWS:
            raise RecSparkError(
                f"{declared.name} has {table_rows:,} ids, and the limit is {_MAX_TABLE_ROWS:,}. Set its max_size."
            )
        null_share = counts.nulls[index] / row_count
        features.append(declared.model_copy(update={"rows": table_rows, "null_share": null_share}))
    return features


def _bucket_features(rows: DataFrame, entries: Sequence[Numeric], null_shares: dict[str, float]) -> list[IdFeature]:
    quantiles = _quantile_boundaries(rows, entries)
    features = []
    for entry in entries:
        values = quantiles[entry.name] if isinstance(entry.buckets, int) else entry.buckets
        # A column with no finite value has null for its quantiles.
        boundaries = sorted(set(values or ()))
        features.append(
            IdFeature(
                name=entry.name,
                kind="buckets",
                columns=(entry.name,),
                rows=FIRST_INDEX + len(boundaries) + 1,
                dim=entry.dim,
                boundaries=tuple(boundaries),
                null_share=null_shares[entry.name],
            )
        )
    return features


def _quantile_boundaries(rows: DataFrame, entries: Sequence[Numeric]) -> dict[str, list[float] | None]:
    """Compute, in one pass, the quantiles of the clipped values of each entry that asks for a number of buckets."""
    aggregates = {}
    for entry in entries:
        if isinstance(entry.buckets, int):
            low, high = bounds(entry)
            value = column(entry.name)
            clipped = F.when(~F.isnan(value) & value.isNotNull(), F.least(F.greatest(value, F.lit(low)), F.lit(high)))
            probabilities = [step / entry.buckets for step in range(1, entry.buckets)]
            aggregates[entry.name] = F.percentile_approx(F.when(F.abs(clipped) < math.inf, clipped), probabilities)
    if not aggregates:
        return {}
    return dict(zip(aggregates, rows.agg(*aggregates.values()).collect()[0], strict=True))
