"""PyTorch on several workers: each one's device, and a torch.distributed process group between them."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from leaffold.core.runtime.communicator import Communicator
from leaffold.errors import LeaffoldError

_TIMEOUT = timedelta(minutes=10)


def select_device(requested_device: str, communicator: Communicator) -> torch.device:
    """Assign a host's GPUs to its workers round-robin. This is a collective call."""
    # `device_count` includes GPUs on which CUDA fails to initialize.
    gpu_count = torch.cuda.device_count() if requested_device != "cpu" and torch.cuda.is_available() else 0
    if communicator.allreduce_any(requested_device == "cuda" and not gpu_count):
        raise LeaffoldError("head.network.device is cuda, but PyTorch finds no GPU on a worker.")
    hosts = communicator.allgather(communicator.host)
    local_rank = hosts[: communicator.rank].count(communicator.host)
    return torch.device("cuda", local_rank % gpu_count) if gpu_count else torch.device("cpu")


@contextmanager
def open_process_group(communicator: Communicator) -> Iterator[Callable[[torch.Tensor], object]]:
    """Yield a function that sums a tensor over the workers, in place. Meanwhile PyTorch uses the worker's threads."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(communicator.threads)
    try:
        if communicator.size == 1:
            yield lambda tensor: None
        else:
            group = _create_gloo_group(communicator)
            yield lambda tensor: group.allreduce([tensor]).wait()
            group.barrier().wait()
    finally:
        torch.set_num_threads(previous_thread_count)


def _create_gloo_group(communicator: Communicator) -> Any:
    """`init_process_group` would listen on every interface, and leave a default group behind in a reused process."""
    is_master = communicator.rank == 0
    listener = socket.create_server((communicator.host, 0)) if is_master else None
    host, port = communicator.broadcast(listener.getsockname()[:2] if listener else ("", 0))
    descriptor = listener.detach() if listener else None
    # In PyTorch 2.5, the libuv store takes no open socket.
    socket_options: dict[str, Any] = {"master_listen_fd": descriptor, "use_libuv": False}
    store = distributed.TCPStore(host, port, communicator.size, is_master, _TIMEOUT, **socket_options)
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=communicator.host)]
    options._timeout = _TIMEOUT
    return gloo(store, communicator.rank, communicator.size, options)
