"""Referring to columns by literal name, without parsing the name as an expression."""

from pyspark.sql import Column
from pyspark.sql import functions as F


def quote_column(name: str) -> Column:
    """Return the column with exactly this name, which may contain dots and backticks."""
    return F.col("`" + name.replace("`", "``") + "`")
