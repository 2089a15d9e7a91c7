"""Keeps torch's threads to as many as the native kernels have found to be worth using.

While another process has one of the cores, a team of threads waits for that core at every operator. The native kernels
notice, and work with fewer. torch's own small operators between them would still wait.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from read_twice.kernels.extension import builds, load

_wanted_threads: ContextVar[int] = ContextVar("wanted_threads", default=1)


@contextmanager
def adaptive_threads() -> Iterator[None]:
    """Lets `sync_torch_threads` lower torch's number of threads, and restores it."""
    threads = torch.get_num_threads()
    token = _wanted_threads.set(threads)
    try:
        yield
    finally:
        _wanted_threads.reset(token)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def sync_torch_threads() -> None:
    wanted = _wanted_threads.get()
    if wanted > 1 and builds() and (threads := load().team_size(wanted)) != torch.get_num_threads():
        torch.set_num_threads(threads)
