"""Finding the model that inference should use, in a place where every executor can read it."""

import tempfile

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.errors import RecSparkError, listing
from rec_spark.stages.context import Context
from rec_spark.stages.manifests import Trained
from rec_spark.training.job import checkpoint_folder, complete_checkpoints

_COPIED = "copied"


def checkpoint_bundle(context: Context, checkpoint: str | int) -> Bundle:
    """A kept checkpoint of the last finished run: `best`, `last`, or its step."""
    trained = context.last(Trained)
    if trained is None:
        raise RecSparkError(f"{context.folder} has no finished run. Run `rec-spark train` first.")
    run = context.path(trained.run)
    kept = {str(step): step for step in complete_checkpoints(run)}
    step = (kept | {"best": trained.outcome.best_step, "last": trained.outcome.steps}).get(str(checkpoint))
    if step is None or str(step) not in kept:
        raise RecSparkError(
            f"There is no checkpoint {checkpoint}. Choose best, last, or one of the steps {listing(kept)}."
        )
    return context.bundle(trained, weights=checkpoint_folder(run, step))


def registered_bundle(context: Context, uri: str | None) -> Bundle:
    """The files of the model at an MLflow URI; by default, of the version that has the pipeline's alias."""
    import mlflow

    tracking = context.tracking
    tracking.make_default()
    uri = uri or f"models:/{tracking.model_name}@{tracking.alias}"
    try:
        model = mlflow.models.Model.load(uri)
    except (mlflow.MlflowException, OSError) as error:
        raise RecSparkError(f"There is no model at {uri}: {error}. Has `rec-spark register` run?") from error
    artifacts = model.flavors.get("python_function", {}).get("artifacts", {})
    if not {"features", "weights"} <= set(artifacts):
        raise RecSparkError(f"{uri} is not a model that rec_spark registered.")

    folder = context.path("served", model.model_uuid)
    if not storage.exists(storage.join(folder, _COPIED)):
        with tempfile.TemporaryDirectory() as download:
            local = mlflow.artifacts.download_artifacts(uri, dst_path=download)
            for name, artifact in artifacts.items():
                storage.copy_folder(storage.join(local, artifact["path"]), storage.join(folder, name))
        with storage.replacing(storage.join(folder, _COPIED)) as marker:
            marker.write(uri.encode())
    return Bundle(**{name: storage.join(folder, name) for name in artifacts})
