"""Values, schemas, keys, folds and a worker's shard of the rows."""
