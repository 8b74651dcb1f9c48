"""`leaffold compare`, on the output of an earlier fit or on a raw table."""

from argparse import Namespace

from leaffold.cli.session import open_spark_session
from leaffold.config import parse_assignments
from leaffold.config.reading import ReadConfig
from leaffold.errors import LeaffoldError
from leaffold.io.config_file import load_config
from leaffold.io.csv.hints import ColumnHints
from leaffold.io.model_format import read_model
from leaffold.io.output_record import MANIFEST
from leaffold.io.storage import Location
from leaffold.spark.io.discovery import validate_source
from leaffold.spark.io.formats.registry import validate_format_name
from leaffold.spark.io.reader import read_table


def run_compare(options: Namespace) -> None:
    validate_source(options.data)
    settings = parse_assignments(options.set)
    fit_directory = _find_fit_directory(options.data)
    model = read_model(fit_directory / "model") if fit_directory else None
    if model and options.label not in (None, model.target.column):
        raise LeaffoldError(
            f"The features in {fit_directory} were made for the label {model.target.column!r}. "
            f"To compare on {options.label!r}, give the raw table."
        )
    label = model.target.column if model else options.label
    if label is not None:
        settings["label"] = label
    config = load_config(options.conf, settings)
    validate_format_name(config.read.format)
    with open_spark_session() as spark:
        from leaffold.pipeline.compare import compare_on_table
        from leaffold.pipeline.spark_pipeline import create_spark_pipeline

        if fit_directory and model:
            # `config.read` describes the raw table, so it does not apply here.
            features = read_table(spark, (fit_directory / "features").uri, ReadConfig())
            compare_on_table(features, model.featurizer, model.metrics["weight"])
        else:
            df = read_table(spark, options.data, config.read, ColumnHints(config.raw_string_columns))
            features, text_result = create_spark_pipeline(df, config).run_text_stage()
            compare_on_table(features, text_result.featurizer, config.weight)


def _find_fit_directory(source: str) -> Location | None:
    """Return the output directory of a fit, if `source` is that directory or its features/."""
    uri = source.rstrip("/") if "://" in source else Location.parse(source).uri
    if "://" in uri and not uri.endswith("/features"):
        return None  # A raw table's storage may be reachable only through Spark.
    directory = Location.parse(uri.removesuffix("/features"))
    return directory if (directory / "model" / MANIFEST).is_file() else None
