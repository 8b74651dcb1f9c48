"""`predict`, `transform` and `explain` on Spark DataFrames."""
