"""Times contenders in turns, in one process, and appends what it finds to a JSON lines file."""

import ctypes
import json
import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

VERSION = 2  # version 1 has no `times`
PACKAGES = ("read-twice", "torch", "transformers", "triton", "fla-core", "mamba-ssm")


@dataclass
class Reported:
    """The result of a contender that times itself in another process."""

    seconds: float


class Phases(NamedTuple):
    """Two times from one run, in seconds, such as prefill and decode."""

    first: float
    second: float


def in_turns(contenders: dict[Any, Callable[[], Phases]], rounds: int, budget: float) -> dict[Any, list[Phases]]:
    """All get equally many turns: two, and then up to `rounds` while less than `budget` seconds have passed."""
    times, start = {name: [] for name in contenders}, time.perf_counter()
    for done in range(rounds):
        if done < 2 or time.perf_counter() - start < budget:
            for name, call in contenders.items():
                times[name].append(call())
    return times


def require_agreement(name: str, found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = float((found.float() - expected.float()).norm() / expected.float().norm())
    if not error <= tolerance:
        raise SystemExit(f"{name} differs from ours by {error:.1e}, so timing it would mean nothing.")


def process_memory(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text()).group(1)) * 1024


class Harness:
    def __init__(self, path: Path, device: torch.device) -> None:
        self.path, self.device, self.on_gpu = path, device, device.type == "cuda"
        lines = path.read_text().splitlines() if path.exists() else []
        self.done = [row["case"] for row in map(json.loads, lines)]
        installed = {distribution.name.replace("_", "-") for distribution in metadata.distributions()}
        cpu = Path("/proc/cpuinfo").read_text()
        self.machine = {
            "device": torch.cuda.get_device_name(device)
            if self.on_gpu
            else re.search(r"model name\s*: (.*)|$", cpu)[1],
            "vectors": torch.backends.cpu.get_cpu_capability(),
            "python": platform.python_version(),
        } | {name: metadata.version(name) for name in PACKAGES if name in installed}

    def wants(self, **case: Any) -> bool:
        """Whether the case has yet to be measured, so that a run can be resumed."""
        self.case = case | ({} if self.on_gpu else {"threads": torch.get_num_threads()})
        return self.case not in self.done

    def _timed(self, call: Callable[[], Any], repeats: int = 1) -> tuple[float, bool]:
        if self.on_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            result = call()
        if self.on_gpu:
            torch.cuda.synchronize()
        elapsed = (time.perf_counter() - start) / repeats
        return (result.seconds, False) if isinstance(result, Reported) else (elapsed, True)

    def _first_call(self, call: Callable[[], Any]) -> dict[str, Any]:
        """The first call at this size, and the most memory that it adds to what the process already holds."""
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        else:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = process_memory("VmRSS")
        seconds, is_here = self._timed(call)
        peak = (torch.cuda.max_memory_allocated() if self.on_gpu else process_memory("VmHWM")) - before
        return {"first_seconds": seconds, "seconds": seconds, "peak_mib": peak / 2**20 if is_here else None}

    def compare(self, contenders: dict[str, Callable[[], Any]], rounds: int = 3, budget: float = 12) -> None:
        """Keeps each contender's best time. One stops taking turns once it has used `budget` seconds."""
        results = {name: self._first_call(call) | {"runs": 1} for name, call in contenders.items()}
        for _ in range(rounds):
            for name, result in results.items():
                if self.on_gpu or result["seconds"] * result["runs"] < budget:
                    seconds, _ = self._timed(contenders[name], 10 if self.on_gpu and result["seconds"] < 0.1 else 1)
                    result.update(seconds=min(result["seconds"], seconds), runs=result["runs"] + 1)
        self._append(results)

    def record(self, times: dict[str, list[float]]) -> None:
        """Keeps the times that contenders took themselves, turn by turn."""
        self._append(
            {
                name: {"first_seconds": seconds[0], "seconds": min(seconds), "peak_mib": None, "runs": len(seconds)}
                | {"times": seconds}
                for name, seconds in times.items()
            }
        )

    def _append(self, results: dict[str, dict[str, Any]]) -> None:
        row = {"version": VERSION, "case": self.case, "results": results, "machine": self.machine}
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        print(
            *self.case.values(), *(f"| {name} {r['seconds'] * 1000:.2f} ms" for name, r in results.items()), flush=True
        )
