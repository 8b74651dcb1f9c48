"""Running Python on executors: pandas UDFs, Arrow maps and barrier stages."""
