"""`plan`: where each table would go on a given set of GPUs, worked out with none present."""

import logging

from rec_spark.config.columns import is_glob
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.errors import RecSparkError, listing
from rec_spark.features.fitted import FILE_NAME, FittedFeatures, IdFeature, NumericFeature
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import PrepareManifest


def sharding_report(
    context: Context, config: RecommenderConfig, *, gpus: int, gpu_memory: float, gpus_per_host: int, host_memory: float
) -> str:
    """The plan as text. Memory is in GB, for one GPU and for one host."""
    logging.getLogger().addFilter(_is_not_noise)
    # The one place outside a rank that imports TorchRec.
    from rec_spark.models.network import build_network
    from rec_spark.training.hosts import Hardware
    from rec_spark.training.recommenders.sharding import RESERVED, plan_tables

    per_host = min(gpus, gpus_per_host)
    if min(gpus, gpus_per_host) < 1 or min(gpu_memory, host_memory) <= 0 or gpus % per_host:
        raise RecSparkError(f"{gpus} GPUs of {gpu_memory:g} GB do not fill hosts with {gpus_per_host} GPUs each.")
    prepared = context.last(PrepareManifest)
    if prepared and prepared.settings == PrepareManifest.settings_of(config):
        features, sized_by = FittedFeatures.read(context.path(prepared.features, FILE_NAME)), "prepared data"
    else:
        features, sized_by = _at_their_limits(config), "features' limits"
    hardware = Hardware(gpus, per_host, int(host_memory * 1e9 / per_host), int(gpu_memory * 1e9))
    tables = build_network(config.model.model_dump(), features).tables
    if not tables:
        return "The model has no embedding tables, so there is nothing to shard."
    verdict = f"Sized by the {sized_by}, the tables fit on {gpus} GPU(s) of {gpu_memory:g} GB"
    return f"{plan_tables(tables, config.train, hardware).describe()}{verdict}, with {RESERVED:.0%} of each kept free."


def _is_not_noise(record: logging.LogRecord) -> bool:
    """On import, FBGEMM warns dozens of times that its table of versions lacks its own."""
    return "_fbgemm_torch_compat_table" not in str(record.msg)


def _at_their_limits(config: RecommenderConfig) -> FittedFeatures:
    """The features as large as `max_size` and `hash_buckets` let them be, for data that is not prepared yet."""
    globs = [name for entry in config.features.entries for name in entry.sources if is_glob(name)]
    features = config.features if globs else config.features_among([])
    entries = features.categorical + features.crosses + features.multi_hot
    if open_ended := globs or [entry.name for entry in entries if not (entry.max_size or entry.hash_buckets)]:
        raise RecSparkError(
            f"The size of {listing(open_ended, most=5)} depends on the data. Run `rec-spark prepare` first, "
            "or name each feature and give it max_size or hash_buckets."
        )
    ids = [IdFeature.declared_by(entry) for entry in entries]
    for entry in (entry for entry in features.numeric if entry.buckets):
        count = entry.buckets if isinstance(entry.buckets, int) else len(entry.buckets or ()) + 1
        ids.append(
            IdFeature(name=entry.name, kind="buckets", columns=entry.sources, rows=FIRST_INDEX + count, dim=entry.dim)
        )
    ids += [feature.as_history() for feature in ids if features.history and feature.name == features.history.column]
    return FittedFeatures(ids=tuple(ids), numeric=tuple(NumericFeature(name=entry.name) for entry in features.numeric))
