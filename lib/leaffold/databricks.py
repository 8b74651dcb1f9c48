"""The entry point of a Databricks wheel task, which fails on any SystemExit and succeeds if an error is swallowed."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import leaffold
from leaffold import cli
from leaffold.errors import LeaffoldError
from leaffold.log import log


def main(parameters: Sequence[str] | None = None) -> None:
    """Run a `leaffold` command; return or raise. The cluster's Spark session is left running."""
    # A running cluster may keep an older wheel.
    log.info(f"leaffold {leaffold.__version__}, from {Path(leaffold.__file__).parent}")
    try:
        cli.run(list(_to_cli_arguments(sys.argv[1:] if parameters is None else parameters)))
    except SystemExit as system_exit:  # From argparse, after --help or a message about the arguments.
        if system_exit.code:
            raise LeaffoldError("The task's parameters are not valid. The line above says why.") from None


def _to_cli_arguments(parameters: Sequence[str]) -> Iterator[str]:
    """Yield the command's arguments. A job passes every parameter as a string: "" if unset, "true" for a flag."""
    for parameter in parameters:
        option, separator, value = parameter.partition("=")
        is_unset = option.startswith("--") and separator and not value
        if option == "--overwrite" and value.lower() in ("true", "false"):
            if value.lower() == "true":
                yield option
        elif not is_unset:
            yield parameter
