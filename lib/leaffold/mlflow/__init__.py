"""A leaffold model as an MLflow pyfunc. It needs the `mlflow` extra."""

from leaffold.errors import import_extra

import_extra("mlflow", "mlflow")

from leaffold.mlflow.flavor import _load_pyfunc, log_model, save_model  # noqa: E402

__all__ = ["_load_pyfunc", "log_model", "save_model"]
