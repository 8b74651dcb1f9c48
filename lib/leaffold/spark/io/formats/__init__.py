"""The input formats. These modules import pyspark and the numeric libraries only when a table is read."""
