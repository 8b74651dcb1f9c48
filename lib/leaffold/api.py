"""`leaffold.fit` and `leaffold.load`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from leaffold.errors import LeaffoldError, import_extra
from leaffold.io.model_format import read_model
from leaffold.io.storage import Location
from leaffold.model import Model, is_spark_frame

if TYPE_CHECKING:
    import pandas as pd
    from pyspark.sql import DataFrame as SparkDataFrame

type Path = str | os.PathLike[str]


def load(path: Path) -> Model:
    """Open a saved model. This needs neither Spark nor Java, and runs no code from the model.

    Args:
        path: The model's directory, as a local path or a URI.

    Returns:
        The model.

    Raises:
        LeaffoldError: If a file is missing, damaged or inconsistent, or was written in a later format.
    """
    return Model(read_model(Location.parse(path)))


def fit(
    df: "SparkDataFrame | pd.DataFrame",
    label: str | None = None,
    *,
    conf: Path | Mapping[str, Any] | None = None,
    out: Path | None = None,
    folder: Path | None = None,
    overwrite: bool = False,
    mlflow: bool | str = False,
    **settings: Any,
) -> Model:
    """Fit a model on Spark. A pandas frame uses the running session, or starts a local one.

    The holdout is set aside before anything is fitted, and is the only source of the reported metrics. Every feature
    that depends on labels is computed out of fold. Rows that share a text, or a `group`, stay in one fold.

    Args:
        df: The labelled rows.
        label: The column to predict, unless `conf` names it.
        conf: A config, as a mapping or as the path of a YAML or JSON file.
        out: A directory for model/, features/, metrics.json and report.html, or a catalog table for the features.
        folder: Where the files go when `out` is a table.
        overwrite: Whether to replace leaffold's earlier outputs there.
        mlflow: True, or an experiment's name, to log the fit to MLflow.
        **settings: Config keys, which outrank `conf`.

    Returns:
        The fitted model.

    Raises:
        LeaffoldError: For a problem with the data, the config or the cluster. The message is one line.
    """
    from leaffold.io.config_file import load_config
    from leaffold.pipeline.fit_job import FitJob
    from leaffold.spark.io.catalog import list_input_files

    config = load_config(conf, settings if label is None else {**settings, "label": label})
    input_paths: set[str] = set()
    if is_spark_frame(df):
        if df.isStreaming:
            raise LeaffoldError("A stream cannot be fitted on. Read the same source with spark.read.")
        if out is not None:
            input_paths = list_input_files(df)
    return Model(FitJob(config, partial(_open_frame, df), input_paths, out, folder, overwrite, mlflow).fit_model())


@contextmanager
def _open_frame(df: "SparkDataFrame | pd.DataFrame") -> Iterator[tuple["SparkDataFrame", dict[str, str]]]:
    import_extra("pyspark", "spark")
    from leaffold.spark.cluster.failures import translate_spark_errors
    from leaffold.spark.cluster.session import get_session
    from leaffold.spark.io.reader import from_pandas

    with (
        translate_spark_errors(),
        nullcontext(df) if is_spark_frame(df) else from_pandas(get_session(), df) as spark_df,
    ):
        yield spark_df, {}
