"""Limits on input tables that both the readers and the fit enforce."""

MAX_COLUMNS = 10_000
