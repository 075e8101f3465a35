"""The MLflow model. This file is also its source, which MLflow runs to load it, so that nothing is pickled."""

from pkgutil import resolve_name
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE

from rec_spark.bundle.manifest import Bundle
from rec_spark.errors import RecSparkError
from rec_spark.serving.runtime import Runtime


class BadRequestError(MlflowException, RecSparkError):
    """MLflow's server passes on the message only of its own errors."""


class RecSparkModel(mlflow.pyfunc.PythonModel):
    """It hands each request to its family's predictor: a class that takes a bundle and a runtime, and has `answer`."""

    # MLflow would read a schema from the hints, and warn that it cannot. The signature is given to it instead.
    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        settings = dict(context.model_config)
        self.predictor = resolve_name(settings.pop("predictor"))(Bundle.of(context.artifacts), Runtime(**settings))

    def predict(self, context: Any, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        try:
            return self.predictor.answer(model_input, params or {})
        except RecSparkError as error:
            raise BadRequestError(str(error), INVALID_PARAMETER_VALUE) from None


mlflow.models.set_model(RecSparkModel())
