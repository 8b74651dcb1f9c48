"""The pyfunc: the model's files, a loader module instead of a pickle, and a copy of leaffold, which is not on PyPI."""

import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.models.model import ModelInfo
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema

import leaffold
from leaffold.core.fitted_model import PREDICTION, PROBABILITY, FittedModel
from leaffold.io.model_format import read_model, write_model
from leaffold.io.storage import Location
from leaffold.model import Model

# The modules that scoring imports. They do not include pyspark, or the report's jinja2 and plotly.
_SCORING_MODULES = (
    "joblib",
    "lightgbm",
    "numba",
    "numpy",
    "pandas",
    "pyarrow",
    "pydantic",
    "scipy",
    "sklearn",
    "threadpoolctl",
    "xgboost",
    "yaml",
)
_OPTIONAL_MODULES = ("catboost", "onnx", "onnxruntime", "safetensors", "tokenizers", "torch", "transformers")
_LABEL_TYPES = {bool: DataType.boolean, int: DataType.long, float: DataType.double, str: DataType.string}


def log_model(model: Model, name: str = "model", **options: Any) -> ModelInfo:
    """Log a model to the active MLflow run, as a pyfunc.

    The pyfunc returns `prediction` and, for classification, `probability`. As with `Model.predict`, its predictions for
    the training rows are in sample. No input example is logged, since that would store a row of the data.

    Args:
        model: A model from `leaffold.fit` or `leaffold.load`.
        name: The model's name in the run.
        **options: Arguments of `mlflow.pyfunc.log_model`, such as `registered_model_name`.

    Returns:
        MLflow's description of the logged model, with its `model_uri`.
    """
    with _stage_pyfunc(model.fitted) as arguments:
        return mlflow.pyfunc.log_model(name=name, **arguments | options)


def save_model(model: Model, path: str | os.PathLike[str], **options: Any) -> None:
    """Write the pyfunc of `log_model` to a directory. Its predictions for the training rows are in sample.

    Args:
        model: A model from `leaffold.fit` or `leaffold.load`.
        path: A local directory, which must be new or empty.
        **options: Arguments of `mlflow.pyfunc.save_model`.
    """
    with _stage_pyfunc(model.fitted) as arguments:
        mlflow.pyfunc.save_model(os.fspath(path), **arguments | options)


class Pyfunc:
    """The object that `mlflow.pyfunc.load_model` wraps. MLflow defines its method names."""

    def __init__(self, model: Model):
        self.model = model

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        scored = self.model.predict(model_input)[self.model.fitted.outputs]
        if PROBABILITY not in scored:
            return scored
        # MLflow's JSON and Spark conversions need lists, not NumPy arrays.
        return scored.assign(**{PROBABILITY: scored[PROBABILITY].map(list)})

    def get_raw_model(self) -> Model:
        return self.model


def _load_pyfunc(path: str) -> Pyfunc:
    """Load the model at `path`. MLflow looks this function up by name in the loader module."""
    return Pyfunc(Model(read_model(Location.parse(path))))


@contextmanager
def _stage_pyfunc(model: FittedModel) -> Iterator[dict[str, Any]]:
    """Write the pyfunc's files to a temporary directory, and yield MLflow's arguments for saving them."""
    with tempfile.TemporaryDirectory(prefix="leaffold-") as directory, warnings.catch_warnings():
        # An example would put a row of the user's data into the model.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        write_model(model, Location.parse(directory) / "model")
        yield {
            "loader_module": "leaffold.mlflow",
            "data_path": f"{directory}/model",
            "code_paths": [_copy_package(Path(directory))],
            "signature": _build_signature(model),
            "pip_requirements": _list_requirements(model),
        }


def _copy_package(directory: Path) -> str:
    package = Path(leaffold.__file__).parent
    if package.is_dir():
        shutil.copytree(package, directory / "leaffold", ignore=shutil.ignore_patterns("__pycache__"))
    else:  # spark-submit ships it as a zip.
        shutil.unpack_archive(package.parent, directory, "zip")
    return str(directory / "leaffold")


def _build_signature(model: FittedModel) -> ModelSignature:
    """Declare the inputs by name only. leaffold validates their values.

    With any fixed type, MLflow would reject valid rows: integers with a null or in a double column, a text column with
    only nulls, a pandas category.
    """
    inputs = Schema([ColSpec(AnyType(), name) for name in model.inputs])
    if not model.target.task.is_classification:
        return ModelSignature(inputs, Schema([ColSpec(DataType.double, PREDICTION)]))
    label_type = _LABEL_TYPES[type(model.target.classes[0])]
    outputs = [ColSpec(label_type, PREDICTION), ColSpec(Array(DataType.double), PROBABILITY)]
    return ModelSignature(inputs, Schema([*outputs]))


def _list_requirements(model: FittedModel) -> list[str]:
    """Pin the installed versions. Scoring one row first imports the optional libraries that the model needs."""
    text_columns = model.featurizer.schema.get_columns("text")
    model.predict(pa.table({name: ["a"] if name in text_columns else pa.nulls(1) for name in model.inputs}))
    optional_modules = [module for module in _OPTIONAL_MODULES if module in sys.modules]
    modules = [*_SCORING_MODULES, *optional_modules, "mlflow"]
    distributions_by_module = metadata.packages_distributions()
    distributions = {name for module in modules for name in distributions_by_module.get(module, ())}
    return sorted(f"{name}=={_get_public_version(name)}" for name in distributions)


def _get_public_version(distribution: str) -> str:
    """Drop any local version label, as in 2.13.0+cpu, since PyPI does not have such builds."""
    return metadata.version(distribution).partition("+")[0]
