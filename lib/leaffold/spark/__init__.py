"""The Spark layer: it moves data, and `leaffold.core` does the computation."""

import warnings

# PySpark warns at every UDF definition. This package's UDFs are tested with pandas 3.
warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
