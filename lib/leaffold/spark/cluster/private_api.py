"""The private attributes of SparkContext that leaffold uses. Check these first when a Spark release breaks it."""

import subprocess
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyspark import SparkContext


def get_max_concurrent_tasks(context: "SparkContext") -> int:
    """Return the slot count that the scheduler checks barrier stages against, which no public API reports."""
    scala_context = context._jsc.sc()
    return scala_context.maxNumConcurrentTasks(scala_context.resourceProfileManager().defaultResourceProfile())


def get_jvm_process(context: "SparkContext") -> subprocess.Popen[bytes]:
    """Return the JVM that PySpark launched. `SparkSession.stop` leaves it running, and no public API ends it."""
    return context._gateway.proc  # type: ignore[union-attr]
