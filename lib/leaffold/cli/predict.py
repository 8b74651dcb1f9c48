"""`leaffold predict`, with or without Spark. Checks that need no JVM come first."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from leaffold.cli.session import log_table_written, open_spark_session
from leaffold.config import parse_assignments
from leaffold.config.reading import ReadConfig
from leaffold.core.fitted_model import FittedModel
from leaffold.io.config_file import load_config
from leaffold.io.csv.hints import ColumnHints
from leaffold.io.model_format import read_model
from leaffold.io.output_directory import OutputDirectory
from leaffold.io.storage import Location
from leaffold.log import log
from leaffold.pipeline import local_predict
from leaffold.spark.io.catalog import TableOutput, is_table_name
from leaffold.spark.io.discovery import open_local_table, validate_source
from leaffold.spark.io.formats.registry import validate_format_name
from leaffold.spark.io.reader import read_table

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def run_predict(options: Namespace) -> None:
    validate_source(options.data)
    model = read_model(Location.parse(options.model))
    config = load_config(options.conf, parse_assignments(options.set) | {"label": model.target.column})
    validate_format_name(config.read.format)
    hints = ColumnHints.from_model(model)
    if is_table_name(options.out):
        _predict_to_table(model, options, config.read, hints)
    else:
        _predict_to_directory(model, options, config.read, hints)


def _predict_to_table(model: FittedModel, options: Namespace, read_config: ReadConfig, hints: ColumnHints) -> None:
    table = TableOutput(options.out, options.overwrite)
    with _score_with_spark(model, options, read_config, hints) as scored:
        table.validate(scored)
        table.write(scored)
        log_table_written(table, scored.sparkSession)


def _predict_to_directory(model: FittedModel, options: Namespace, read_config: ReadConfig, hints: ColumnHints) -> None:
    output_directory = OutputDirectory(Location.parse(options.out), options.overwrite)
    output_directory.validate([options.data, options.model])
    local_table = open_local_table(options.data, read_config, hints)
    if local_table and local_predict.can_score_locally(local_table):
        log.info("Scoring, without Spark ...")
        with output_directory.stage_replacement() as staging:
            local_predict.predict_locally(model, local_table, staging, options.explain)
    else:
        with _score_with_spark(model, options, read_config, hints) as scored:
            from leaffold.spark.io.writer import commit_table

            commit_table(scored, output_directory)
    log.info(f"Wrote {output_directory.root}")


@contextmanager
def _score_with_spark(
    model: FittedModel, options: Namespace, read_config: ReadConfig, hints: ColumnHints
) -> Iterator["DataFrame"]:
    with open_spark_session() as spark:
        from leaffold.spark.scoring import explanations, predictions

        df = read_table(spark, options.data, read_config, hints)
        scored = explanations.explain(model, df) if options.explain else predictions.predict(model, df)
        log.info("Scoring ...")
        yield scored
