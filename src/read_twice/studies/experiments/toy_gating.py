"""The toy model's four panels: the plateau, the escape from it, interference, and the reach of a gate."""

import math
from dataclasses import dataclass
from pathlib import Path

from read_twice.studies.experiments.experiment import Experiment, having
from read_twice.studies.experiments.fitting import generator
from read_twice.studies.experiments.toy_model import (
    Learner,
    Memorising,
    predicted_accuracy,
    reach,
    simulated_accuracy,
)
from read_twice.studies.plots import panels
from read_twice.studies.runner import Row
from read_twice.support.statistics import table

TASK = Memorising(keys=32, length=8, distance=4, flips=0.1)
SIZE, LENGTH, DISTANCES = 128, 1024, (1, 16, 128)  # of the retrieval panel
NO_DECAY = 1e9


@dataclass(frozen=True)
class ToyGating(Experiment):
    """`trained` and `flowed` are initial retentions: for SGD at batch 128 and rate 0.1, and for the gradient flow."""

    steps: int
    contexts: int
    trained: tuple[float, ...]
    flowed: tuple[float, ...]
    taus: tuple[float, ...] = (2, 8, 32, 128, 512, 2048, NO_DECAY)
    reach_size: int = 512
    reach_taus: tuple[float, ...] = (1, 2, 4, 8, 16, 32)

    def runs(self, seed: int) -> list[Row]:
        kinds = {"plateau": self.trained, "escape": self.flowed, "retrieval": self.taus, "reach": self.reach_taus}
        return [{"panel": panel, "at": at, "seed": seed} for panel, values in kinds.items() for at in values]

    def measure(self, run: Row, checkpoint: Path) -> Row:
        rng, at = generator(run), run["at"]
        if run["panel"] == "plateau":
            learner, history, due = Learner(TASK, at, rng), [], 1.0
            for step in range(1, self.steps + 1):
                learner.descend(learner.gradients(128), 0.1)
                if step >= due:
                    history.append({"step": step} | learner.measure())
                    due = step * 1.1
            return {"history": history}
        if run["panel"] == "escape":
            return {"time": Learner(TASK, at, rng).escape_time()}
        shape = (SIZE, LENGTH, at) if run["panel"] == "retrieval" else (self.reach_size, int(8 * at) + 8, at)
        both = {"simulated": simulated_accuracy(*shape, self.contexts, rng), "predicted": predicted_accuracy(*shape)}
        if run["panel"] == "reach":
            return {name: reach(values) for name, values in both.items()}
        return {name: [float(v[d - 1]) for d in DISTANCES] + [float(v.mean())] for name, v in both.items()}

    def report(self, rows: list[Row], figure: Path) -> str:
        plateaus, escapes, retrievals, reaches = (
            having(rows, panel=name) for name in ("plateau", "escape", "retrieval", "reach")
        )
        laws = [1 / (row["at"] * math.log(1 / row["at"])) for row in escapes]
        with panels(figure, 2, 2) as (a, b, c, d):
            for row in plateaus:
                steps, memorising, retrieving = (
                    [point[key] for point in row["history"]] for key in ("step", "memorising", "retrieving")
                )
                (line,) = a.plot(steps, retrieving, label=f"retention {row['at']:g}")
                a.plot(steps, memorising, "--", color=line.get_color())
            a.axhline(TASK.plateau, color="grey", linestyle=":", label="predicted plateau")
            a.set(xscale="log", xlabel="step", ylabel="margin", title="Retrieving, and memorising (dashed)")
            b.loglog(laws, [row["time"] for row in escapes], "o", label="gradient flow")
            b.loglog(laws, [law * escapes[-1]["time"] / laws[-1] for law in laws], label="in proportion")
            b.set(xlabel=r"$1 / (\alpha_0 \log(1 / \alpha_0))$", ylabel="time", title="Escape from the plateau")
            finite = [row for row in retrievals if row["at"] < NO_DECAY]
            for index, distance in enumerate(DISTANCES):
                taus = [row["at"] for row in finite]
                (line,) = c.plot(taus, [row["predicted"][index] for row in finite], label=f"distance {distance}")
                c.plot(taus, [row["simulated"][index] for row in finite], "o", color=line.get_color())
            c.set(
                xscale="log", xlabel=r"memory length $\tau$", ylabel="accuracy", title="Formula, and simulation (dots)"
            )
            for name, style in (("simulated", "o"), ("predicted", "-")):
                d.plot([row["at"] for row in reaches], [row[name] for row in reaches], style, label=name)
            d.set(xlabel=r"memory length $\tau$", ylabel="distance", title="Reach at 75% accuracy")
            for axes in (a, b, c, d):
                axes.legend()
        before = ([p["memorising"] for p in r["history"] if p["retrieving"] < 0.1] for r in plateaus)
        peaks = [(f"{r['at']:g}", f"{max(margins):.2f}") for r, margins in zip(plateaus, before, strict=True)]
        times = [
            (f"{r['at']:g}", f"{r['time']:,.0f}", f"{r['time'] / x:.1f}") for r, x in zip(escapes, laws, strict=True)
        ]
        means = [(f"{r['at']:g}", f"{r['simulated'][-1]:.3f}", f"{r['predicted'][-1]:.3f}") for r in retrievals]
        spans = [
            (
                r["at"],
                r["simulated"],
                r["predicted"],
                f"{r['simulated'] / r['at'] / math.log(self.reach_size / r['at']):.2f}",
            )
            for r in reaches
        ]
        return "\n".join(
            [
                table(["Initial retention", f"Memorising margin before escape (plateau {TASK.plateau:.2f})"], peaks),
                table(["Initial retention a", "Escape time", "Times a log(1 / a)"], times),
                table(["Memory length", "Mean accuracy over distances", "Predicted"], means),
                table(["Memory length t", "Reach", "Predicted", "Over t log(d / t)"], spans),
            ]
        )


PRESETS = {
    "paper": ToyGating(200_000, 20_000, (0.5, 0.1, 0.01, 0.001, 0.0002), (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)),
    "small": ToyGating(70_000, 1500, (0.1, 0.0001), (1e-3, 1e-4, 1e-5, 2e-6)),
}
