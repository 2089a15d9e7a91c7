"""What an experiment is, and how one is run."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from read_twice.studies.runner import Row, Runner
from read_twice.support.files import write_text
from read_twice.support.settings import write_json
from read_twice.support.statistics import Estimate, pooled_mean

VERSION = 1  # of results.json


@dataclass(frozen=True)
class Experiment(ABC):
    """Its fields are a preset. Its runs are independent, so each process takes whole ones."""

    @abstractmethod
    def runs(self, seed: int) -> list[Row]:
        """What tells each run from the others."""

    @abstractmethod
    def measure(self, run: Row, checkpoint: Path) -> Row: ...

    @abstractmethod
    def report(self, rows: list[Row], figure: Path) -> str:
        """Draws the figure, and returns tables."""

    def conduct(self, folder: Path, seed: int) -> str:
        """Resumes `folder`, and writes results.json, figure.png and report.md, which the main process returns."""
        settings = {"experiment": type(self).__name__, "seed": seed} | asdict(self)
        runner = Runner(folder, settings)
        jobs = {",".join(f"{key}={value}" for key, value in run.items()): run for run in self.runs(seed)}

        def work(batch: list[tuple[str, Row]]) -> list[Row]:
            ((name, run),) = batch
            row = run | self.measure(run, folder / f"{name}.pt")
            (folder / f"{name}.pt").unlink(missing_ok=True)
            return [row]

        rows = runner.collect("runs", {name: (name, run) for name, run in jobs.items()}, work)
        if not runner.state.is_main_process:
            return ""
        write_json(folder / "results.json", {"version": VERSION, "settings": settings, "runs": rows})
        report = self.report(rows, folder / "figure.png")
        write_text(folder / "report.md", report)
        return report


def having(rows: list[Row], **fields: Any) -> list[Row]:
    return [row for row in rows if all(row.get(name) == value for name, value in fields.items())]


def over_seeds(shares: Iterable[float]) -> Estimate:
    """Their mean, with Student's 95% interval cut to 0 and 1."""
    values = list(shares)
    mean, low, high = pooled_mean([value] for value in values)
    return Estimate(mean, max(0.0, low), min(1.0, high)) if len(values) > 1 else Estimate(mean, 0.0, 1.0)
