"""A busy process that competes with this one for two cores."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

SPIN = "import os, sys\nparent = int(sys.argv[1])\nwhile os.getppid() == parent:\n    sum(range(100_000))"


def confine(cores: set[int]) -> None:
    """Moves every thread of this process. New threads and processes inherit it."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


@contextmanager
def busy_neighbour() -> Iterator[None]:
    """It also ends by itself if this process is killed."""
    cores = os.sched_getaffinity(0)
    confine(set(sorted(cores)[:2]))
    neighbour = subprocess.Popen([sys.executable, "-c", SPIN, str(os.getpid())])
    try:
        yield
    finally:
        neighbour.kill()
        neighbour.wait()
        confine(cores)
