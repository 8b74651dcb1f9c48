"""The numeric core. It takes Arrow and NumPy, and never imports pyspark."""
