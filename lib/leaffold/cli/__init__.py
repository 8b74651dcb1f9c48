"""The `leaffold` command, and the arguments of the jobs. A command's modules are imported only when it runs."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from leaffold import __version__
from leaffold.errors import LeaffoldError, find_disk_full_message, iterate_causes

_FIT_COMMANDS = {
    "fit": "fit a model; write model/, features/, metrics.json and report.html",
    "text-features": "run only the first stage of fit; write text_features/",
    "leaf-features": "run fit up to its second stage; write features/",
    "train": "run the stages of fit that have not finished yet",
}


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. See {self.prog} --help.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _OneLineErrorParser(
        prog="leaffold", description="Leak-free text scores, leaf features and XGBoost, on Spark."
    )
    parser.add_argument("--version", action="version", version=f"leaffold {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, description: str, out_help: str | None = None) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=description, description=description)
        subparser.add_argument("--data", required=True, metavar="PATH", help="a file, directory, glob or catalog table")
        if out_help:
            subparser.add_argument("--out", required=True, metavar="PATH", help=out_help)
            subparser.add_argument("--overwrite", action="store_true", help="replace leaffold's earlier files in --out")
        subparser.add_argument("--conf", metavar="FILE", help="a YAML config")
        subparser.add_argument(
            "--set",
            action="extend",
            nargs="+",
            default=[],
            metavar="KEY=VALUE",
            help="a dotted config key and a YAML value",
        )
        return subparser

    for name, description in _FIT_COMMANDS.items():
        subparser = add_command(name, description, "the directory for the results, or SCHEMA.TABLE for the features")
        subparser.add_argument(
            "--folder", metavar="DIR", help="where the model and other files go when --out is a table"
        )
        if name in ("fit", "train"):
            subparser.add_argument(
                "--mlflow", nargs="?", const=True, metavar="EXPERIMENT", help="log the fit to MLflow"
            )
        subparser.add_argument("--label", metavar="COLUMN", help="the column to predict, unless the config names it")
        if name == "text-features":
            subparser.add_argument("--tfidf", action="store_true", help="also write the TF-IDF vectors to tfidf/")
    predict = add_command(
        "predict", "score a table with a saved model", "the Parquet directory, or SCHEMA.TABLE, to write"
    )
    predict.add_argument("--model", required=True, metavar="DIR", help="the model/ directory of a fit")
    predict.add_argument("--explain", action="store_true", help="add each row's margin, contributions and words")
    compare = add_command("compare", "rank five kinds of tree ensemble on a table, or on the features/ of a fit")
    compare.add_argument("--label", metavar="COLUMN", help="the column to predict; a fit's features/ needs none")
    return parser


def run(arguments: Sequence[str]) -> None:
    """Run one command. It does not exit the process when it succeeds or fails, as a Databricks task requires."""
    options = build_parser().parse_args(arguments)
    if options.command == "compare":
        from leaffold.cli.compare import run_compare

        run_compare(options)
    elif options.command == "predict":
        from leaffold.cli.predict import run_predict

        run_predict(options)
    else:
        from leaffold.cli.fit import run_fit

        run_fit(options)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. Invalid input exits with a one-line message and a non-zero status."""
    try:
        run(sys.argv[1:] if arguments is None else arguments)
    except (Exception, KeyboardInterrupt) as error:
        # Py4J and Numba can raise another error while they handle an interrupt.
        if any(isinstance(cause, KeyboardInterrupt) for cause in iterate_causes(error)):
            sys.exit(130)
        if isinstance(error, LeaffoldError):
            sys.exit(f"Error: {' '.join(str(error).splitlines())}")
        if isinstance(error, OSError) and (message := find_disk_full_message(error)):
            sys.exit(f"Error: Cannot write {error.filename or 'a temporary file'}: {message}.")
        raise


def run_job(command: str) -> None:
    """Run `command` with the arguments of a script in jobs/, and then stop the submitted session."""
    try:
        main([command, *sys.argv[1:]])
    finally:
        if session := sys.modules.get("leaffold.spark.cluster.session"):
            session.end_submitted_session()
