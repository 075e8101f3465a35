"""The MLflow pyfunc model. MLflow stores this file and runs it to load the model, so nothing is pickled.

A stored copy may run against any release of the package, so it imports only what docs/formats.md lists as pinned.
"""

import inspect
from pkgutil import resolve_name
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE

from rec_spark.bundle.manifest import Bundle
from rec_spark.errors import RecSparkError
from rec_spark.serving.runtime import Runtime

# A model's stored copy of this file names these paths, which therefore never change.
PREDICTORS = {
    "recommender": "rec_spark.serving.recommender:Recommender",
    "forecaster": "rec_spark.forecasting.predictor:ForecastPredictor",
    "text_classifier": "rec_spark.text.predictor:TextPredictor",
}


class BadRequestError(MlflowException, RecSparkError):
    """An error in a request. MLflow's server shows the client a message only if it is from an `MlflowException`."""


class RecSparkModel(mlflow.pyfunc.PythonModel):
    """Passes each request to the family's predictor: a class that takes a bundle and a runtime, and has `answer`."""

    # MLflow would try to infer a schema from the type hints, and warn that it cannot. It is given a signature instead.
    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        settings = dict(context.model_config)
        predictor_class = resolve_name(PREDICTORS[settings.pop("family")])
        self.predictor = predictor_class(Bundle.of(context.artifacts), Runtime(**settings))

    def predict(self, context: Any, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        known = list(params or ())
        if unknown := [str(name) for name in self._params_of_caller() if name not in known]:
            message = (
                f"The model has no param {', '.join(unknown)[:200]}. It takes {', '.join(sorted(known)) or 'none'}."
            )
            raise BadRequestError(message, INVALID_PARAMETER_VALUE)
        try:
            return self.predictor.answer(model_input, params or {})
        except RecSparkError as error:
            raise BadRequestError(str(error), INVALID_PARAMETER_VALUE) from None

    def _params_of_caller(self) -> Any:
        """Return the params as the caller gave them to `PyFuncModel.predict`, in this process or through a server.

        MLflow drops those that the signature lacks before it calls a model, and has no hook that shows them. They are
        still an argument of that call, further up this thread's stack.
        """
        entry_point = inspect.unwrap(mlflow.pyfunc.PyFuncModel.predict).__code__
        frame = inspect.currentframe()
        while frame and frame.f_code is not entry_point:
            frame = frame.f_back
        # The call may be that of another model, which has params of its own and has unwrapped this one.
        if frame and getattr(frame.f_locals["self"]._model_impl, "python_model", None) is self:
            return frame.f_locals.get("params") or ()
        return ()


mlflow.models.set_model(RecSparkModel())
