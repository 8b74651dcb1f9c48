"""`leaffold fit` and the commands that run its stages. Checks that need no JVM come first."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from leaffold.cli.session import log_table_written, open_spark_session
from leaffold.config import parse_assignments
from leaffold.io.config_file import load_config
from leaffold.log import log
from leaffold.pipeline.fit_job import FitJob
from leaffold.spark.io.discovery import validate_source
from leaffold.spark.io.formats.base import ReadResult
from leaffold.spark.io.reader import read_training_table


def run_fit(options: Namespace) -> None:
    settings = parse_assignments(options.set)
    if options.label is not None:
        settings["label"] = options.label
    config = load_config(options.conf, settings)
    validate_source(options.data, config.read.format)

    @contextmanager
    def open_input() -> Iterator[ReadResult]:
        with open_spark_session() as spark:
            yield read_training_table(spark, options.data, config.read, config.raw_string_columns)
            if job.table:
                log_table_written(job.table, spark)

    mlflow = getattr(options, "mlflow", False)
    job = FitJob(config, open_input, [options.data], options.out, options.folder, options.overwrite, mlflow)
    if options.command == "text-features":
        job.write_text_features(options.tfidf)
    elif options.command == "leaf-features":
        job.write_leaf_features()
    else:
        job.fit_model()
    assert job.directory, "--out is required"
    log.info(f"Wrote {job.directory.root}")
