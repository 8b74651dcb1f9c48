"""What each stage of a fit computes from Arrow tables. `leaffold.pipeline` runs them in order."""
