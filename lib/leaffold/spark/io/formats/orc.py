"""ORC, through Spark's data source."""

from leaffold.spark.io.formats.base import InputFormat


class OrcFormat(InputFormat):
    name = "orc"
    title = "ORC"
    suffixes = ("orc",)
