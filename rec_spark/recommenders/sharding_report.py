"""The command `plan`, which shows how the embedding tables would be sharded on a set of GPUs, without needing any."""

import logging

from rec_spark.config.columns import is_glob
from rec_spark.config.model import network_options
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.errors import RecSparkError, listing
from rec_spark.features.fitted import FILE_NAME, FittedFeatures, HistoryRule, IdFeature, NumericFeature
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import PrepareManifest


def sharding_report(
    context: Context, config: RecommenderConfig, *, gpus: int, gpu_memory: float, gpus_per_host: int, host_memory: float
) -> str:
    """Return the sharding plan as text. `gpu_memory` is for one GPU and `host_memory` for one host, both in GB."""
    logging.getLogger().addFilter(_is_not_fbgemm_noise)
    # This is the only code outside a training rank that imports TorchRec.
    from rec_spark.models.network import build_network, tables_with_weights
    from rec_spark.training.hosts import Hardware
    from rec_spark.training.recommenders.sharding import RESERVED, plan_tables

    per_host = min(gpus, gpus_per_host)
    if per_host < 1 or min(gpu_memory, host_memory) <= 0 or gpus % per_host:
        raise RecSparkError(f"{gpus} GPUs of {gpu_memory:g} GB do not fill hosts with {gpus_per_host} GPUs each.")
    prepared = context.last_manifest(PrepareManifest)
    if prepared and prepared.settings == PrepareManifest.settings_fingerprint(config):
        features = FittedFeatures.read(context.path(prepared.features, FILE_NAME))
        sized_by = "prepared data"
    else:
        features = _features_at_size_limits(config)
        sized_by = "features' limits"
    hardware = Hardware(gpus, per_host, int(host_memory * 1e9 / per_host), int(gpu_memory * 1e9))
    tables = build_network(network_options(config.model), features).tables
    if not tables_with_weights(tables):
        return "The model has no embedding tables, so there is nothing to shard."
    verdict = f"Sized by the {sized_by}, the tables fit on {gpus} GPU(s) of {gpu_memory:g} GB"
    plan = plan_tables(tables, config.train, hardware)
    return f"{plan.describe()}{verdict}, with {RESERVED:.0%} of each kept free."


def _is_not_fbgemm_noise(record: logging.LogRecord) -> bool:
    """Filter out FBGEMM's many warnings on import that its version is missing from its compatibility table."""
    return "_fbgemm_torch_compat_table" not in str(record.msg)


def _features_at_size_limits(config: RecommenderConfig) -> FittedFeatures:
    """Return the features at the largest sizes that `max_size` and `hash_buckets` allow."""
    globs = [name for entry in config.features.entries for name in entry.sources if is_glob(name)]
    features = config.features if globs else config.features_among([])
    unbounded = globs or [entry.name for entry in features.id_entries if not (entry.max_size or entry.hash_buckets)]
    if unbounded:
        raise RecSparkError(
            f"The size of {listing(unbounded, most=5)} depends on the data. Run `rec-spark prepare` first, "
            "or name each feature and give it max_size or hash_buckets."
        )
    ids = [IdFeature.declared_by(entry) for entry in features.id_entries]
    for entry in features.numeric:
        if entry.buckets:
            bucket_count = entry.buckets if isinstance(entry.buckets, int) else len(entry.buckets) + 1
            table_rows = FIRST_INDEX + bucket_count
            ids.append(
                IdFeature(name=entry.name, kind="buckets", columns=entry.sources, rows=table_rows, dim=entry.dim)
            )
    for frozen in features.frozen_entries:
        # A frozen vector has no table, so its length does not matter here.
        ids.append(IdFeature(name=frozen.name, kind="vector", columns=frozen.sources, rows=0, dim=frozen.dim, length=1))
    fitted = FittedFeatures(ids=tuple(ids), numeric=tuple(NumericFeature(name=each.name) for each in features.numeric))
    history = features.history
    return fitted.with_history(history, HistoryRule(length=history.length)) if history else fitted
