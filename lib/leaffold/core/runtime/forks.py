"""OpenMP in a forked process."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps

_IMPORTING_PID = os.getpid()


def make_fork_safe[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a function that starts OpenMP threads, as XGBoost and PyTorch do.

    GNU OpenMP keeps a pool for each calling thread. A forked child's main thread inherits its pool without the pool's
    threads, and would wait for them forever. A new thread gets a new pool.
    """

    @wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if os.getpid() == _IMPORTING_PID or threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(function, *args, **kwargs).result()

    return call_function
