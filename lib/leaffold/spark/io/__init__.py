"""Reading and writing tables through Spark."""
