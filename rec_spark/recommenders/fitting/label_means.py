"""`binarize: mean` is settled once for a pipeline. A mean that moved each night could flip a whole rating's label."""

from rec_spark import storage
from rec_spark.config.data import Label, LabelEntry
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.terminal import say
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import PreparedData, PrepareManifest
from rec_spark.workspace.model_copies import find_model


def with_settled_means(context: Context, config: RecommenderConfig, *, is_warm_start: bool) -> RecommenderConfig:
    """Return the config with each `mean` replaced by the threshold that the parent or the last `prepare` had."""
    if not (columns := _columns_at_mean(config)):
        return config
    settled = _of_last_prepare(context, config)
    if is_warm_start:
        settled |= _of_parent(context, config, is_needed=not settled)
    settled = {name: settled[name] for name in columns if name in settled}
    for name, threshold in settled.items():
        say(f"The mean of {name} was settled at {threshold:.10g}. To change that, set `binarize` to a number.")

    def with_threshold(label: Label | LabelEntry) -> Label | LabelEntry:
        return label.model_copy(update={"binarize": settled[label.column]}) if label.column in settled else label

    labels = {"label": with_threshold(config.label), "labels": tuple(map(with_threshold, config.labels))}
    return config.model_copy(update=labels)


def with_means_recorded(data: PreparedData, config: RecommenderConfig, folder: str) -> PreparedData:
    thresholds = _thresholds(folder, config.label.column, data.label.threshold)
    return data.model_copy(update={"label_means": {name: thresholds[name] for name in _columns_at_mean(config)}})


def _columns_at_mean(config: RecommenderConfig) -> list[str]:
    labels: list[Label | LabelEntry] = [config.label, *config.labels]
    return [label.column for label in labels if label.column and label.binarize == "mean"]


def _of_last_prepare(context: Context, config: RecommenderConfig) -> dict[str, float]:
    last = context.last_manifest(PrepareManifest)
    if last is None:
        return {}
    if last.label_means is None:
        return _thresholds(context.path(last.features), config.label.column, last.label.threshold)
    return dict(last.label_means)


def _of_parent(context: Context, config: RecommenderConfig, *, is_needed: bool) -> dict[str, float]:
    """The weights go on learning the label that they have learned, even in a new workspace."""
    parent = find_model(context, str(config.train.init_from))
    if parent is None:
        return {}
    label = parent.settings.get("label", {})
    threshold = label.get("binarize")
    if threshold == "mean":
        threshold = context.tracking.parameter(parent.mlflow_run, "data.label_threshold")
        if threshold is None and is_needed:
            raise RecSparkError(
                f"Version {parent.version} had `binarize: mean`, and its MLflow run, which has that mean, is gone. "
                "Set label.binarize to the number."
            )
    features = parent.bundle(context).features
    return _thresholds(features, label.get("column"), None if threshold is None else float(threshold))


def _thresholds(features_folder: str, column: str | None, threshold: float | None) -> dict[str, float]:
    """The features name each of several labels. A single label's column and threshold are stored elsewhere."""
    features = FittedFeatures.read_if_present(storage.join(features_folder, FILE_NAME))
    labels = [(label.column, label.threshold) for label in features.labels] if features else []
    if not labels and column:
        labels = [(column, threshold)]
    return {name: value for name, value in labels if value is not None}
