"""Progress messages for the terminal or notebook. Raise the level of the "leaffold" logger to silence it."""

import logging
import sys


class _PrintHandler(logging.Handler):
    """Prints to the current `sys.stdout`, or `sys.stderr` for warnings, which a notebook or a test may replace."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(f"Warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)


log = logging.getLogger("leaffold")
log.addHandler(_PrintHandler())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
