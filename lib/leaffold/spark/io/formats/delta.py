"""Delta Lake tables, through the Delta connector."""

from leaffold.spark.io.formats.base import InputFormat


class DeltaFormat(InputFormat):
    name = "delta"
    title = "Delta"
    log_pattern = "_delta_log/*.json"
