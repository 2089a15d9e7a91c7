"""Runs a study's jobs in batches and over processes, keeps each result on disk, and resumes."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from read_twice.support.files import write_text
from read_twice.support.settings import claim

VERSION = 1
Job = TypeVar("Job")
Row = dict[str, Any]


def digest(content: Any) -> str:
    """A short name for data, which changes if the data does."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def evenly_spaced(items: Sequence[Job], limit: int | None) -> list[Job]:
    count = min(limit or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]


def processes(device: torch.device | None = None) -> PartialState:
    """Those of `accelerate launch`, or this one alone. Processes on CPUs find each other only if told that they are."""
    return PartialState(cpu=not torch.accelerator.is_available() if device is None else device.type == "cpu")


class Runner:
    """`predictions.jsonl` has one line a job, under its `key`. Other processes write beside it until a step ends."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.folder = folder
        self.state = PartialState()
        self.path = folder / "predictions.jsonl"
        with self.state.main_process_first():
            claim(folder, settings, VERSION)
        with self._alone():
            self._gather()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Keeps other commands out while this one writes. The system frees the lock if it is killed."""
        with ExitStack() as stack:
            try:
                if self.state.is_main_process:
                    stack.enter_context(FileLock(self.folder / ".lock", timeout=0))
            except Timeout:
                raise ValueError(
                    f"Another command is working in {self.folder}. Wait for it, then run this again."
                ) from None
            self.state.wait_for_everyone()
            yield

    def _gather(self) -> None:
        self.state.wait_for_everyone()
        if self.state.is_main_process:
            parts = sorted(self.folder.glob("predictions.part-*.jsonl"))
            rows = {key: row for path in (self.path, *parts) for key, row in _read(path).items()}
            write_text(self.path, "".join(json.dumps(row) + "\n" for row in rows.values()))
            for part in parts:
                part.unlink()
        self.state.wait_for_everyone()
        self.rows = _read(self.path)
        self.state.wait_for_everyone()

    def collect(
        self, title: str, jobs: Mapping[str, Job], work: Callable[[list[Job]], list[Row]], batch_size: int = 1
    ) -> list[Row]:
        """Each job's result, in order. Neighbours share a batch, so order the jobs by length."""
        keyed = {f"{title}/{name}": job for name, job in jobs.items()}
        if missing := {key: job for key, job in keyed.items() if key not in self.rows}:
            with self._alone():
                self._do(title, missing, work, batch_size)
                self._gather()
        return [self.rows[key] for key in keyed]

    def _do(self, title: str, jobs: dict[str, Job], work: Callable[[list[Job]], list[Row]], batch_size: int) -> None:
        rank = self.state.process_index
        own = list(jobs)[rank :: self.state.num_processes]
        path = self.folder / f"predictions.part-{rank}.jsonl" if rank else self.path
        with path.open("a", encoding="utf-8") as file, tqdm(desc=title, total=len(own), disable=rank > 0) as bar:
            for start in range(0, len(own), batch_size):
                keys = own[start : start + batch_size]
                results = zip(keys, work([jobs[key] for key in keys]), strict=True)
                file.writelines(json.dumps({"key": key} | row) + "\n" for key, row in results)
                file.flush()
                os.fsync(file.fileno())
                bar.update(len(keys))


def _read(path: Path) -> dict[str, Row]:
    """A last line without its newline was cut short, and its job runs again."""
    rows = {}
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else (), 1):
        try:
            row = json.loads(line)
            rows[row["key"]] = row
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{path}:{number} is damaged. Delete that line, and its job will run again.") from None
    return rows
