"""Translating Spark tracebacks into one-line errors that name the cause."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import SparkSession

from leaffold.errors import LeaffoldError, get_first_line
from leaffold.spark.cluster.timeouts import RERUN_HINT, cancel_on_stall

_INSTALL_HINT = "Install leaffold on every worker, or start the job with ./spark-submit.sh, which ships it."
_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_MEMORY_HINT = "The usual cause is too little memory: raise spark.executor.memoryOverhead, or add workers."

# Regular expression -> message template. The first pattern that matches the traceback is used.
_MESSAGE_BY_PATTERN = {
    r"leaffold\.errors\.LeaffoldError: (.*)": r"\1",
    r"(No space left on device|Disk quota exceeded)": r"Spark cannot write: \1. Check the output and spark.local.dir.",
    r"PYTHON_VERSION_MISMATCH\D*(\d+)\D+(\d+)": (
        rf"The workers run Python \1.\2, and the driver {_PYTHON_VERSION}. "
        f"Point spark.pyspark.python at a Python {_PYTHON_VERSION}."
    ),
    r"exec: (python[\d.]+): not found": r"The workers have no \1 on their PATH. Install it there.",
    r'Cannot run program "([^"]*)"': r"The workers cannot start \1. Point spark.pyspark.python at their Python.",
    r"No module named '([\w.]+)'": rf"The workers' Python has no \1. {_INSTALL_HINT}",
    r"(?:PACKAGE_NOT_INSTALLED|UNSUPPORTED_PACKAGE_VERSION)\] ([^;\n]*)": rf"On the workers, \1. {_INSTALL_HINT}",
    r"sun\.misc\.Unsafe or java\.nio\.DirectByteBuffer": (
        "Arrow does not work on the workers' Java. Use Java 17, which suits every Spark from 3.5 on."
    ),
    r"OutOfMemoryError:? ?(.*)": (
        r"Spark's JVM ran out of memory (\1). Raise spark.executor.memory and spark.driver.memory."
    ),
    r"ExecutorLostFailure \(executor (\S+) .*?\) Reason: ([^.\n]*)": (
        rf"Executor \1 was lost (\2). {RERUN_HINT} {_MEMORY_HINT}"
    ),
    r"Python worker exited unexpectedly|\bMemoryError\b": (
        f"A worker's Python process died. {RERUN_HINT} {_MEMORY_HINT}"
    ),
    r"Checkpoint block \S+ not found|FetchFailed": f"An executor was lost, with the rows that it held. {RERUN_HINT}",
    r"XGBoostError:(?s:.*?)(?:collective|socket|tracker)": (
        f"The workers could not reach each other, or one of them died. They need open ports between them. {RERUN_HINT}"
    ),
    r"Barrier execution mode does not allow.*? more slots": f"Executors were lost, and too few are left. {RERUN_HINT}",
    r"Could not recover from a failed barrier ResultStage(?s:.*?)(?:Connection reset|Broken pipe|EOFException)": (
        f"A worker was lost. {RERUN_HINT} {_MEMORY_HINT}"
    ),
}


@contextmanager
def translate_spark_errors() -> Iterator[None]:
    """Cancel Spark jobs that stall in this context, and raise recognized failures as one-line `LeaffoldError`s."""
    try:
        with cancel_on_stall(SparkSession.getActiveSession()):
            yield
    except LeaffoldError:
        raise
    except Exception as error:
        if _is_from_spark(error) and (message := match_known_error(str(error))):
            raise LeaffoldError(message) from None
        raise


def match_known_error(traceback: str) -> str | None:
    """Return the one-line message for a recognized failure, or None."""
    for pattern, template in _MESSAGE_BY_PATTERN.items():
        if match := re.search(pattern, traceback):
            return match.expand(template)
    return None


def get_root_cause(error: Exception) -> str:
    """Return the message of the innermost Java exception, or else the error's first line."""
    causes = re.findall(r"^(?:Caused by)?: (?:[\w.$]+: )?(.+)", str(error), re.MULTILINE)
    return (causes[-1] if causes else get_first_line(error))[:400]


def _is_from_spark(error: Exception) -> bool:
    # Spark 3.5 raises some JVM errors as plain RuntimeErrors.
    return type(error).__module__.startswith(("pyspark", "py4j")) or "org.apache.spark" in str(error)
