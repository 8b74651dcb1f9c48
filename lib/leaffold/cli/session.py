"""What the commands share once they need Spark."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from leaffold.errors import import_extra
from leaffold.log import log
from leaffold.spark.io.catalog import TableOutput

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@contextmanager
def open_spark_session() -> Iterator["SparkSession"]:
    """Yield the session, and translate the Spark errors raised inside the context. The session is not stopped."""
    import_extra("pyspark", "spark")
    from leaffold.spark.cluster.session import get_session

    spark = get_session()
    from leaffold.spark.cluster.failures import translate_spark_errors

    with translate_spark_errors():
        yield spark


def log_table_written(table: TableOutput, spark: "SparkSession") -> None:
    log.info(f"Wrote {table}")
    table.warn_if_temporary(spark)
