"""The MLflow pyfunc model. MLflow stores this file and runs it to load the model, so nothing is pickled.

A stored copy may run against any release of the package, so it imports only what docs/formats.md lists as pinned.
"""

import copy
import inspect
from pkgutil import resolve_name
from typing import Any

import mlflow
import numpy as np
import pandas as pd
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
_SCALARS = {type(None), str, bool, int, float, np.int64, np.float64}
_PLAIN_TYPES = set(map(np.dtype, (object, bool, np.int32, np.int64, np.float64)))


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
        known, call = list(params or ()), self._arguments_of_caller()
        if unknown := [str(name) for name in call.get("params") or () if name not in known]:
            message = (
                f"The model has no param {', '.join(unknown)[:200]}. It takes {', '.join(sorted(known)) or 'none'}."
            )
            raise BadRequestError(message, INVALID_PARAMETER_VALUE)
        schema = call and call["self"].metadata.get_input_schema()
        if schema and getattr(self.predictor, "takes_plain_requests", False):
            if "_predict" not in vars(call["self"]) and hasattr(mlflow.pyfunc, "_enforce_params_schema"):
                _skip_check_of_plain_requests(call["self"])
            # MLflow has checked the first request even so, which must get the answer that it would get later.
            if (plain := _as_plain(call["data"], schema)) is not None:
                model_input = plain
        try:
            return self.predictor.answer(model_input, params or {})
        except RecSparkError as error:
            raise BadRequestError(str(error), INVALID_PARAMETER_VALUE) from None

    def _arguments_of_caller(self) -> dict[str, Any]:
        """Return the arguments as the caller gave them to `PyFuncModel.predict`, in this process or through a server.

        MLflow drops the params that the signature lacks before it calls a model, and has no hook that shows them. They
        are still an argument of that call, further up this thread's stack.
        """
        entry_point = inspect.unwrap(mlflow.pyfunc.PyFuncModel.predict).__code__
        frame = inspect.currentframe()
        while frame and frame.f_code is not entry_point:
            frame = frame.f_back
        # The call may be that of another model, which has params of its own and has unwrapped this one.
        if frame and getattr(frame.f_locals["self"]._model_impl, "python_model", None) is self:
            return dict(frame.f_locals)
        return {}


def _skip_check_of_plain_requests(loaded: Any) -> None:
    """MLflow's check of inputs of any type only copies them, cell by cell, and takes longer than the model does.

    Only this loaded model changes. It keeps its signature, and MLflow still checks its params and its other requests.
    """
    signature, model, checked = loaded.metadata.signature, loaded.unwrap_python_model(), copy.copy(loaded)

    def predict(data: Any, params: dict[str, Any] | None = None) -> Any:
        if _as_plain(data, signature.inputs) is None:
            return checked._predict(data, params)
        return model.predict(None, data, mlflow.pyfunc._enforce_params_schema(params, signature.params))

    loaded._predict = predict


def _as_plain(data: Any, schema: Any) -> Any:
    """Return a request's columns, or None if MLflow might refuse it, warn of it or convert it."""
    if type(data) not in (dict, pd.DataFrame):
        return None
    if not set(schema.required_input_names()) <= set(data) <= set(schema.input_names()):
        return None
    if isinstance(data, pd.DataFrame):
        return data if data.columns.is_unique and set(data.dtypes) <= _PLAIN_TYPES else None
    # As in MLflow, lists of text belong to one row, unless the predictor finds that they are columns.
    if all(
        type(value) in _SCALARS or (type(value) is list and all(type(each) is str for each in value))
        for value in data.values()
    ):
        return {name: [value] for name, value in data.items()}
    are_columns = {*map(type, data.values())} == {list} and len({*map(len, data.values())}) == 1
    return data if are_columns else None


mlflow.models.set_model(RecSparkModel())
