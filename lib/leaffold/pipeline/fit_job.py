"""One fit with its checks, its lock and its outputs. The command and `leaffold.fit` both run this."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

from leaffold.config import Config
from leaffold.errors import LeaffoldError, import_extra
from leaffold.io.output_directory import FIT_OUTPUTS, OutputDirectory
from leaffold.io.sources import escape_glob
from leaffold.io.storage import Location
from leaffold.spark.io.catalog import TableOutput, is_table_name

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from leaffold.core.fitted_model import FittedModel
    from leaffold.pipeline.runner import FitResult
    from leaffold.pipeline.spark_pipeline import SparkPipeline

type Path = str | os.PathLike[str]
# Yields the training table, and how each of its CSV columns was read.
type OpenInput = Callable[[], AbstractContextManager[tuple["DataFrame", Mapping[str, str]]]]


class FitJob:
    """Checks that need no JVM run in the constructor, so that a mistake is reported at once.

    A catalog table can hold the features but not the model, so when `out` names one, the files go to `folder`.
    """

    def __init__(
        self,
        config: Config,
        open_input: OpenInput,
        input_paths: Iterable[str],
        out: Path | None,
        folder: Path | None,
        overwrite: bool,
        mlflow: bool | str = False,
    ):
        _validate_names(config)
        self.config = config
        self.open_input = open_input
        self.table = TableOutput(str(out), overwrite) if out is not None and is_table_name(out) else None
        if self.table and folder is None:
            raise LeaffoldError(
                f"The output {out} reads as a table, which takes the features: name a directory for the model with "
                f"--folder (folder=). To write a directory of that name instead, write ./{out}."
            )
        if folder is not None and not self.table:
            raise LeaffoldError("--folder (folder=) is for an output that is a table, such as main.shop.features.")
        root = folder if self.table else out
        self.directory = None if root is None else OutputDirectory(Location.parse(root), overwrite, FIT_OUTPUTS)
        if self.directory:
            self.directory.validate(input_paths)
        self.tracker = None
        if mlflow:
            import_extra("mlflow", "mlflow")
            from leaffold.mlflow.tracking import Tracker

            self.tracker = Tracker(None if mlflow is True else mlflow)
        if config.language_model.name:
            from leaffold.io.huggingface.pretrained import locate_model

            locate_model(config.language_model)

    def write_text_features(self, include_tfidf: bool) -> None:
        """Run the first stage, and write text_features/."""
        with self._open_pipeline() as pipeline:
            from leaffold.core.data.shard import INTERNAL_COLUMNS
            from leaffold.pipeline.tfidf_table import build_tfidf_table

            table, text = pipeline.run_text_stage()
            pipeline.checkpoints.write_output("text_features", table.drop(*INTERNAL_COLUMNS))
            if include_tfidf:
                pipeline.checkpoints.write_output("tfidf", build_tfidf_table(pipeline.profile, text.featurizer))
            pipeline.commit_outputs(finished=False)
            self._write_catalog_table(pipeline, "text_features")

    def write_leaf_features(self) -> None:
        """Run the first two stages, and write features/."""
        with self._open_pipeline() as pipeline:
            pipeline.run_leaf_stage(*pipeline.run_text_stage())
            pipeline.commit_outputs(finished=False)
            self._write_catalog_table(pipeline, "features")

    def fit_model(self) -> "FittedModel":
        """Run the whole fit, and write whichever outputs were asked for."""
        with self._open_pipeline() as pipeline:
            result = pipeline.fit()
            if self.directory:
                _write_model_files(result, pipeline.timer.seconds, self.directory)
                pipeline.commit_outputs(finished=True)
            self._write_catalog_table(pipeline, "features")
            if self.tracker:
                self.tracker.log(result.model, self.config, result.samples, pipeline.timer.seconds)
            return result.model

    @contextmanager
    def _open_pipeline(self) -> Iterator["SparkPipeline"]:
        with ExitStack() as stack:
            if self.directory:
                stack.enter_context(self.directory.hold_lock())
            df, csv_conventions = stack.enter_context(self.open_input())
            # This import takes a second, which has overlapped with the start of Spark.
            from leaffold.pipeline.spark_pipeline import create_spark_pipeline

            if self.table:
                self.table.validate(df)
            yield create_spark_pipeline(df, self.config, self.directory, csv_conventions)

    def _write_catalog_table(self, pipeline: "SparkPipeline", name: str) -> None:
        """Copy the committed output `name` to the catalog table, if there is one."""
        if self.table and self.directory:
            from leaffold.spark.io.writer import get_spark_uri

            spark = pipeline.cluster.spark
            self.table.write(spark.read.parquet(escape_glob(get_spark_uri(spark, self.directory.root / name))))


def _validate_names(config: Config) -> None:
    """Raise if the config names a task or a head that is not registered."""
    defaults = Config(label=config.label)
    # The registries import the numeric libraries, which should otherwise load while Spark starts.
    if config.task is not None:
        from leaffold.core.tasks.inference import validate_task_name

        validate_task_name(config.task)
    if config.head != defaults.head:
        from leaffold.core.heads.registry import validate_head_kinds

        validate_head_kinds(config)


def _write_model_files(result: "FitResult", seconds: dict[str, float], directory: OutputDirectory) -> None:
    from leaffold import report
    from leaffold.io.model_format import write_model

    directory.check_lock()
    write_model(result.model, directory.staging / "model")
    metrics = json.dumps(result.model.metrics | {"seconds": seconds}, indent=1, ensure_ascii=False)
    (directory.staging / "metrics.json").write(metrics.encode())
    (directory.staging / "report.html").write(report.render_page(result.model, result.samples, seconds).encode())
