"""The MLflow model. This file is also its source, which MLflow runs to load it, so that nothing is pickled."""

from typing import Any

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE

from rec_spark.bundle.manifest import Bundle
from rec_spark.errors import RecSparkError
from rec_spark.serving.request import request_columns
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.scorer import Scorer


class BadRequestError(MlflowException, RecSparkError):
    """MLflow's server passes on the message only of its own errors."""


class RecSparkModel(mlflow.pyfunc.PythonModel):
    # MLflow would read a schema from the hints, and warn that it cannot. The signature is given to it instead.
    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        self.scorer = Scorer(Bundle(**context.artifacts), Runtime(**(context.model_config or {})))
        self._columns, self._lists = self.scorer.encoder.features.columns, self.scorer.encoder.features.list_columns

    def predict(self, context: Any, model_input: Any, params: dict[str, Any] | None = None) -> list[float]:
        try:
            return self.scorer.scores(request_columns(model_input, self._columns, lists=self._lists)).tolist()
        except RecSparkError as error:
            raise BadRequestError(str(error), INVALID_PARAMETER_VALUE) from None


mlflow.models.set_model(RecSparkModel())
