"""Small Spark jobs that check the workers' packages, memory and barrier support before a fit."""

import importlib
import json
import os
import socket
import time
from collections.abc import Iterator, Sequence
from typing import NotRequired, TypedDict

import pyarrow as pa
from pyspark.sql import SparkSession

from leaffold import __version__
from leaffold.core.transformers.libraries import NO_TELEMETRY
from leaffold.errors import LeaffoldError
from leaffold.log import log
from leaffold.spark.cluster.failures import get_root_cause, match_known_error
from leaffold.spark.cluster.timeouts import TIMEOUT_SETTING, cancel_when, get_executor_timeout

_REQUIRED_PACKAGES = ("leaffold", "numba", "pandas", "pyarrow", "pydantic", "sklearn", "xgboost")


class WorkerReport(TypedDict):
    """The result of one probe task. `versions` ends at the first package that fails with `import_error`."""

    host: str
    versions: dict[str, str]
    memory_bytes: NotRequired[int]
    import_error: NotRequired[str]


def validate_workers(spark: SparkSession, task_count: int, extra_packages: Sequence[str] = ()) -> dict[str, int]:
    """Raise unless every worker can use Arrow and import the packages. Return each host's memory in bytes."""
    driver_version = __version__
    packages = [*_REQUIRED_PACKAGES, *extra_packages]

    # Pickled by value, and it refers to no function or class of leaffold, so a worker without leaffold can run it.
    def probe_worker(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for variable, value in NO_TELEMETRY.items():
            os.environ.setdefault(variable, value)
        list(batches)  # Reading the input checks that Arrow works on the executor's JVM.
        versions: dict[str, str] = {}
        report: dict[str, object] = {"host": socket.gethostname(), "versions": versions}
        try:
            for name in packages:
                versions[name] = importlib.import_module(name).__version__
                if name == "leaffold" and versions[name] == driver_version:
                    from leaffold.core.runtime.resources import get_memory_bytes

                    report["memory_bytes"] = get_memory_bytes()
        except Exception as error:
            message = " ".join(str(error).split())
            report["import_error"] = f"{name}: {message[:200]}"
        yield pa.record_batch([pa.array([json.dumps(report)])], ["report"])

    tasks = spark.range(task_count, numPartitions=task_count)
    rows = tasks.mapInArrow(probe_worker, "report string").collect()  # type: ignore[arg-type]
    reports: list[WorkerReport] = [json.loads(row.report) for row in rows]
    validate_reports(reports)
    return {report["host"]: report["memory_bytes"] for report in reports}


def validate_reports(reports: list[WorkerReport]) -> None:
    """Raise if a worker lacks a package, or has versions that cannot work with the driver or the other workers."""
    for report in reports:
        if "import_error" in report:
            raise LeaffoldError(
                f"The worker on {report['host']} cannot import {report['import_error']}. "
                "Install it on every worker, or start the job with ./spark-submit.sh, which ships it."
            )
        if report["versions"]["leaffold"] != __version__:
            raise LeaffoldError(
                f"The worker on {report['host']} has leaffold {report['versions']['leaffold']}, and the driver "
                f"{__version__}. Install the same on both, and restart the cluster."
            )
    worker_versions = {report["versions"]["xgboost"] for report in reports if "xgboost" in report["versions"]}
    if worker_versions:
        _validate_xgboost_versions(sorted(worker_versions))


def find_barrier_error(spark: SparkSession, worker_count: int) -> str | None:
    """Run an empty barrier stage of `worker_count` tasks. Return the reason why it failed, or None."""
    timeout = get_executor_timeout(spark)
    deadline = time.monotonic() + timeout
    try:
        with cancel_when(spark, lambda: time.monotonic() > deadline, TimeoutError):
            tasks = spark.range(worker_count, numPartitions=worker_count)
            tasks.mapInArrow(lambda batches: batches, "id long", barrier=True).collect()
    except TimeoutError:
        return f"{worker_count} task slots did not come free together in {timeout} s ({TIMEOUT_SETTING})"
    except Exception as error:
        # `validate_workers` has just run an ordinary task, so an unrecognized error is caused by barrier mode.
        if match_known_error(str(error)):
            raise
        return f"This cluster refuses barrier stages ({get_root_cause(error)})"
    return None


def _validate_xgboost_versions(worker_versions: list[str]) -> None:
    if len(worker_versions) > 1:
        raise LeaffoldError(
            f"The workers have different versions of xgboost ({', '.join(worker_versions)}), "
            "which cannot train together."
        )
    import xgboost

    if _parse_major_minor(worker_versions[0]) > _parse_major_minor(xgboost.__version__):
        log.warning(
            f"The workers have xgboost {worker_versions[0]}, and the driver {xgboost.__version__}, "
            "which may not read their models."
        )


def _parse_major_minor(version: str) -> tuple[int, int]:
    major, minor, *_ = version.split(".")
    return int(major), int(minor)
