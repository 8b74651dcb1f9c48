"""The Spark session, the cluster's resources, and its failures."""
