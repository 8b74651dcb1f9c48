"""A catalog table as an output. Like a directory, it is replaced only on request, and only if leaffold wrote it."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from leaffold import __version__
from leaffold.errors import LeaffoldError, get_first_line
from leaffold.log import log
from leaffold.spark.io.discovery import may_be_table

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

# An unquoted identifier starts with a letter, so that run.2 and lr0.05 are directories.
_IDENTIFIER = r"[^\W\d]\w*|`[^`]+`"
_OWNER_PROPERTY = "leaffold.version"


def is_table_name(out: str | os.PathLike[str]) -> bool:
    """Return True if `out` is SCHEMA.TABLE or CATALOG.SCHEMA.TABLE and, as for an input, no such local path exists."""
    if not isinstance(out, str) or not re.fullmatch(rf"({_IDENTIFIER})(\.({_IDENTIFIER})){{1,2}}", out):
        return False
    return may_be_table(out) and not os.path.lexists(out)


def list_input_files(df: "DataFrame") -> set[str]:
    """Return the files that `df` reads. Empty on the catalogs and platforms that do not expose them."""
    from pyspark.errors import PySparkException

    try:
        return set(df.inputFiles())
    except PySparkException:
        return set()


class TableOutput:
    """A table to write. A table property marks it as written by leaffold."""

    def __init__(self, name: str, overwrite: bool):
        self.name = name
        self.overwrite = overwrite
        *namespace, self.unqualified_name = (part.strip("`") for part in re.findall(_IDENTIFIER, name))
        self.quoted_schema = ".".join(f"`{part}`" for part in namespace)
        self.quoted_name = f"{self.quoted_schema}.`{self.unqualified_name}`"

    def __str__(self) -> str:
        return f"the table {self.name}"

    def validate(self, source: "DataFrame") -> None:
        """Raise, before any computation, if the table cannot be created, or if writing it could destroy data."""
        from pyspark.errors import PySparkException

        spark = source.sparkSession
        try:
            spark.sql(f"DESCRIBE NAMESPACE {self.quoted_schema}").collect()
        except PySparkException as error:
            raise LeaffoldError(
                f"The output {self.name} is a table name, but its schema cannot be opened; "
                f"for a directory, write ./{self.name}. Spark says: {get_first_line(error)}"
            ) from None
        if self._get_replaceable_properties(spark) is None:
            return
        if list_input_files(source) & list_input_files(spark.table(self.quoted_name)):
            raise LeaffoldError(f"The input reads from {self}. Choose another output.")

    def write(self, df: "DataFrame") -> None:
        spark = df.sparkSession
        with self._translate_errors():
            properties = self._get_replaceable_properties(spark)
            if properties is None:
                df.write.saveAsTable(self.quoted_name, mode="error")
            elif any(key.startswith("delta.") for key in properties):
                # One commit, which keeps the table's grants and history.
                df.write.saveAsTable(self.quoted_name, mode="overwrite", overwriteSchema="true")
            else:
                self._replace_by_rename(df)
            spark.sql(f"ALTER TABLE {self.quoted_name} SET TBLPROPERTIES ('{_OWNER_PROPERTY}' = '{__version__}')")

    def warn_if_temporary(self, spark: "SparkSession") -> None:
        """Warn if the catalog is in memory, and so is lost when the command's session ends."""
        from pyspark.errors import PySparkException

        with suppress(PySparkException):  # Serverless platforms hide most settings.
            is_built_in = spark.catalog.getTable(self.quoted_name).catalog == "spark_catalog"
            if is_built_in and spark.conf.get("spark.sql.catalogImplementation") == "in-memory":
                log.warning(
                    f"This Spark has no metastore, so the name {self.name} is lost when it stops. "
                    f"The files stay under {spark.catalog.getDatabase(self.quoted_schema).locationUri}."
                )

    def _get_replaceable_properties(self, spark: "SparkSession") -> dict[str, str] | None:
        """Return the existing table's properties, or None if there is no table. Raise if it may not be replaced."""
        if not spark.catalog.tableExists(self.quoted_name):
            return None
        properties = {row[0]: row[1] for row in spark.sql(f"SHOW TBLPROPERTIES {self.quoted_name}").collect()}
        if _OWNER_PROPERTY not in properties:
            raise LeaffoldError(
                f"The table {self.name} was not written by leaffold, so it is not replaced. Choose another output."
            )
        if not self.overwrite:
            raise LeaffoldError(
                f"The table {self.name} already exists. Choose another output, or pass --overwrite (overwrite=True)."
            )
        return properties

    def _replace_by_rename(self, df: "DataFrame") -> None:
        """Spark's overwrite mode would drop the old rows before it had computed the new ones."""
        staging_table = f"{self.quoted_schema}.`{self.unqualified_name}_leaffold_{uuid.uuid4().hex[:8]}`"
        df.write.saveAsTable(staging_table, mode="error")
        log.info(f"  The new rows are in {staging_table}, which now replaces the old table")
        df.sparkSession.sql(f"DROP TABLE {self.quoted_name}")
        df.sparkSession.sql(f"ALTER TABLE {staging_table} RENAME TO `{self.unqualified_name}`")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from pyspark.errors import AnalysisException, SparkRuntimeException

        try:
            yield
        except (AnalysisException, SparkRuntimeException) as error:
            raise LeaffoldError(f"Cannot write {self}: {get_first_line(error)}") from error
