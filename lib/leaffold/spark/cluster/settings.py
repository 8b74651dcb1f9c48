"""Spark settings. scripts/submit.py also uses them, so this module does not import pyspark at the top level."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from leaffold.core.runtime.resources import count_cores, get_memory_bytes

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

LOCAL_MASTER = re.compile(r"local(?:\[(\d+|\*)(?:,\s*\d+)?\])?")
LOOPBACK_SETTINGS = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
QUIET_SETTINGS = {"spark.python.sql.dataFrameDebugging.enabled": "false", "spark.ui.showConsoleProgress": "false"}
DAEMON_MODULE = "leaffold.spark.daemon"
GC_OPTION = "-XX:+UseParallelGC"
# With the default thresholds, the C2 compiler takes a fifth of a short fit's CPU time. Hot loops still reach it.
_JIT_THRESHOLD_OPTIONS = (
    "-XX:Tier4InvocationThreshold=150000",
    "-XX:Tier4MinInvocationThreshold=20000",
    "-XX:Tier4CompileThreshold=300000",
    "-XX:Tier4BackEdgeThreshold=800000",
)
# One page fault per 2 MiB of new memory, not per 4 KiB. GLIBC_TUNABLES does the same for the Python workers.
_HUGE_PAGES_OPTION = "-XX:+UseTransparentHugePages"
# The class data sharing archive from `leaffold.warm_up`. A JVM ignores one from other jars or another Java version.
CLASS_ARCHIVE = Path(sys.prefix, "share", "leaffold", "spark-classes.jsa")
_MEBIBYTES_PER_UNIT = {"k": 1 / 1024, "m": 1.0, "g": 1024.0, "t": 1024.0**2}


def get_setting(spark: "SparkSession", key: str) -> str:
    """Return the value of a Spark setting, or an empty string if it is unset or hidden."""
    from pyspark.errors import PySparkException

    try:
        return spark.conf.get(key, None) or ""
    except PySparkException:  # Serverless platforms hide most settings.
        return ""


def get_local_variables() -> dict[str, str]:
    """Return the default environment variables of a local session."""
    # On a busy machine, long spin-waits of OpenMP threads make tree training many times slower.
    return {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable, "GOMP_SPINCOUNT": "2000"}


def get_local_settings() -> dict[str, str]:
    """Return the default Spark settings of a local session."""
    settings = {
        **LOOPBACK_SETTINGS,
        **QUIET_SETTINGS,
        # Most of the work happens in the Python workers, outside this heap.
        "spark.driver.memory": f"{max(1024, get_memory_bytes() // 2**20 // 6)}m",
        "spark.driver.maxResultSize": "0",
        "spark.driver.extraJavaOptions": _build_java_options(),
        "spark.executorEnv.GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"),
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": str(count_cores()),
        "spark.sql.session.timeZone": "UTC",
    }
    uses_driver_python = os.environ.get("PYSPARK_PYTHON", sys.executable) == sys.executable
    # Forking after the numeric libraries have loaded is safe only on Linux.
    if sys.platform == "linux" and uses_driver_python:
        settings["spark.python.daemon.module"] = DAEMON_MODULE
    return settings


def parse_mebibytes(size: str) -> float:
    """Parse a size in Spark's syntax, such as "4g". Return 0 for an empty or invalid one."""
    match = re.fullmatch(r"(\d+)([kmgt]?)b?", size.strip().lower())
    if not match:
        return 0
    number, unit = match.groups()
    return int(number) * _MEBIBYTES_PER_UNIT[unit or "m"]


def _build_java_options() -> str:
    options = [GC_OPTION, *_JIT_THRESHOLD_OPTIONS]
    if sys.platform == "linux":
        options.append(_HUGE_PAGES_OPTION)
    if CLASS_ARCHIVE.exists():
        options += [f'"-XX:SharedArchiveFile={CLASS_ARCHIVE}"', "-Xlog:disable"]
    return " ".join(options)
