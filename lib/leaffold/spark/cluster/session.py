"""Getting the caller's Spark session, or starting a local one with its logging suppressed."""

import importlib
import logging
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from pyspark.sql import SparkSession

from leaffold.errors import LeaffoldError
from leaffold.spark.cluster.failures import get_root_cause
from leaffold.spark.cluster.platform import is_connect
from leaffold.spark.cluster.settings import DAEMON_MODULE, get_local_settings, get_local_variables, get_setting

# Any of these means that the platform, not leaffold, decides where Spark runs.
_PLATFORM_VARIABLES = ("PYSPARK_GATEWAY_PORT", "SPARK_REMOTE", "DATABRICKS_RUNTIME_VERSION")
_CANCEL_TIMEOUT_SECONDS = 5


def has_external_session() -> bool:
    """Return True if a session is active, or if spark-submit or the platform configures the one to be created."""
    return any(name in os.environ for name in _PLATFORM_VARIABLES) or SparkSession.getActiveSession() is not None


def get_session() -> SparkSession:
    """Return the active session, the one that spark-submit or the platform set up, or else a new local one."""
    active_session = SparkSession.getActiveSession()
    if active_session is not None:
        return active_session
    # These imports overlap with the start of the JVM.
    with ThreadPoolExecutor(1) as pool:
        for module in ("leaffold.core.stages.text", "leaffold.core.stages.head", "xgboost"):
            pool.submit(importlib.import_module, module)
        spark = _create_platform_session() if has_external_session() else create_local_session()
        _install_interrupt_handler(spark)
    if get_setting(spark, "spark.python.daemon.module") == DAEMON_MODULE:
        threading.Thread(target=_start_python_workers, args=[spark], daemon=True).start()
    return spark


def end_submitted_session() -> None:
    """Stop a spark-submit session. After a barrier stage, a timer in Spark 3.5 would keep the JVM from exiting."""
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ and not _is_databricks()
    if is_submitted and (spark := SparkSession.getActiveSession()):
        with suppress(Exception):  # Ctrl-C also ends spark-submit's JVM.
            spark.stop()


def _is_databricks() -> bool:
    return "DATABRICKS_RUNTIME_VERSION" in os.environ


def _install_interrupt_handler(spark: SparkSession) -> None:
    """Replace PySpark's SIGINT handler, which reuses the interrupted Py4J connection and so fails with tracebacks."""
    if _is_databricks() or is_connect(spark) or threading.current_thread() is not threading.main_thread():
        return
    context = spark.sparkContext

    def cancel_jobs() -> None:
        with suppress(Exception):  # The JVM may have ended.
            context.cancelAllJobs()

    def handle_interrupt(*_: object) -> None:
        logging.getLogger().addFilter(_is_not_from_py4j)
        # Py4J opens a separate connection for each thread.
        thread = threading.Thread(target=cancel_jobs, daemon=True)
        thread.start()
        thread.join(_CANCEL_TIMEOUT_SECONDS)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle_interrupt)


def _is_not_from_py4j(record: logging.LogRecord) -> bool:
    """Py4J logs an interrupted call on the root logger, with a traceback, and then raises it too."""
    return os.path.basename(os.path.dirname(record.pathname)) != "py4j"


def _start_python_workers(spark: SparkSession) -> None:
    """Run an empty task, so that worker imports overlap with reading. A failure recurs in the first real task."""
    with suppress(Exception):
        spark.range(1, numPartitions=1).mapInArrow(lambda batches: batches, "id long").collect()


def _create_platform_session() -> SparkSession:
    try:
        spark = SparkSession.builder.getOrCreate()
    except Exception as error:
        raise LeaffoldError(f"Spark did not start: {get_root_cause(error)}") from error
    if not _is_databricks():
        _disable_sql_error_loggers()
    return spark


def create_local_session(master: str = "local[*]", **settings: str) -> SparkSession:
    """Start a session on 127.0.0.1. `settings` override leaffold's default Spark settings."""
    if not os.environ.get("JAVA_HOME") and not shutil.which("java"):
        raise LeaffoldError("Spark needs Java 17 or later, and none was found. Install it, or set JAVA_HOME.")
    os.environ.update(get_local_variables() | os.environ)
    builder = SparkSession.builder.master(master).appName("leaffold")
    for key, value in {**get_local_settings(), **settings}.items():
        builder = builder.config(key, value)
    with _redirect_jvm_stderr():
        spark = builder.getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    _disable_sql_error_loggers()
    return spark


def _disable_sql_error_loggers() -> None:
    """Disable the loggers with which PySpark prints every SQL error in full before raising it."""
    for name in ("DataFrameQueryContextLogger", "SQLQueryContextLogger"):
        logging.getLogger(name).disabled = True


@contextmanager
def _redirect_jvm_stderr() -> Iterator[None]:
    """Redirect stderr to a temporary file while the JVM starts. The JVM inherits that file for its lifetime.

    Failures still arrive as exceptions. LEAFFOLD_DEBUG=1 leaves Spark's log on the terminal.
    """
    if os.environ.get("LEAFFOLD_DEBUG"):
        yield
        return
    original_stderr = os.dup(2)
    with tempfile.TemporaryFile("w+") as log_file:
        os.dup2(log_file.fileno(), 2)
        try:
            yield
        except RuntimeError as error:
            log_file.seek(0)
            cause = " ".join(log_file.read().split())[-400:]
            raise LeaffoldError(f"Spark did not start; it needs Java 17 or later. {cause}") from error
        finally:
            os.dup2(original_stderr, 2)
            os.close(original_stderr)
