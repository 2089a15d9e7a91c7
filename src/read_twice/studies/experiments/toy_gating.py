"""The toy model's four panels: the plateau, the escape from it, interference, and the reach of a gate.

The gating paper's one-layer model, simulated, and the paper's formulas for it.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.studies.experiments.experiment import Experiment, having
from read_twice.studies.experiments.fitting import generator
from read_twice.studies.plots import panels
from read_twice.studies.runner import Row
from read_twice.support.statistics import table


def retention(log_rate: Tensor, length: int) -> Tensor:
    """Of each context position, oldest first."""
    return (-torch.arange(length, 0, -1) * log_rate.exp()).exp()


def hidden(keys: Tensor, labels: Tensor, queries: Tensor, log_rate: Tensor) -> Tensor:
    """[batch, queries, d + 1], from keys [batch, length, d], their labels, and queries [batch, queries, d]."""
    tokens = torch.cat([keys, labels[..., None]], dim=-1)
    asked = F.pad(queries, (0, 1))
    return asked + (asked @ tokens.mT * retention(log_rate, keys.shape[1])) @ tokens


class Memorising(NamedTuple):
    """`keys` orthonormal keys with fixed labels, each flipped with probability `flips` wherever it is shown."""

    keys: int
    length: int
    distance: int
    flips: float

    @property
    def plateau(self) -> float:
        return math.log((1 - self.flips) / self.flips)

    def initial_rates(self, alpha: float) -> tuple[float, float]:
        """Of the memorising and of the retrieving margin."""
        return (1 + alpha) ** 2 * (1 - 2 * self.flips) / (2 * self.keys), alpha**2 / 2

    @property
    def crossover(self) -> float:
        root = math.sqrt((1 - 2 * self.flips) / self.keys)
        return root / (1 - root)


class Learner:
    """Trains the readout and the decay from zero and from the retention `alpha`. Keys are the coordinate axes."""

    def __init__(self, task: Memorising, alpha: float, rng: torch.Generator) -> None:
        self.task = task
        self.rng = rng
        self.base = torch.randint(2, (task.keys,), generator=rng).double() * 2 - 1
        self.readout = torch.zeros(task.keys + 1, dtype=torch.float64, requires_grad=True)
        self.log_rate = torch.tensor(-math.log(alpha) / task.distance, dtype=torch.float64).log().requires_grad_(True)

    def _margins(self, asked: Tensor, is_flipped: Tensor) -> Tensor:
        task = self.task
        place = self.task.length - self.task.distance
        shown = (asked[:, None] + torch.arange(task.length) - place) % task.keys
        keys = F.one_hot(shown, task.keys).double()
        labels = self.base[shown] * (1 - 2 * is_flipped.double())
        return labels[:, place] * (hidden(keys, labels, keys[:, place, None], self.log_rate)[:, 0] @ self.readout)

    def _population(self) -> tuple[Tensor, Tensor]:
        """The margin and the probability of every key, unflipped and flipped."""
        count = self.task.keys
        flips = self.task.flips
        is_flipped = torch.arange(2 * count) >= count
        margins = self._margins(torch.arange(count).repeat(2), is_flipped[:, None])
        return margins, (1 - flips + (2 * flips - 1) * is_flipped.double()) / count

    def gradients(self, batch_size: int | None = None) -> tuple[Tensor, ...]:
        """Of the logistic loss on a random batch, or on the whole population."""
        if batch_size is None:
            margins, weights = self._population()
        else:
            asked = torch.randint(self.task.keys, (batch_size,), generator=self.rng)
            is_flipped = torch.rand(batch_size, self.task.length, generator=self.rng) < self.task.flips
            margins = self._margins(asked, is_flipped)
            weights = torch.tensor(1 / batch_size)
        return torch.autograd.grad((F.softplus(-margins) * weights).sum(), (self.readout, self.log_rate))

    @torch.no_grad()
    def descend(self, gradients: tuple[Tensor, ...], rate: float) -> None:
        self.readout -= rate * gradients[0]
        self.log_rate -= rate * gradients[1]

    @torch.no_grad()
    def measure(self) -> dict[str, float]:
        """The two margins, told apart by flipping the label, and the accuracy."""
        margins, weights = self._population()
        kept, flipped = margins.view(2, -1).mean(1).tolist()
        accuracy = float(weights[margins > 0].sum())
        return {"memorising": (kept - flipped) / 2, "retrieving": (kept + flipped) / 2, "accuracy": accuracy}

    def escape_time(self) -> float:
        """Follows the population's gradient flow until the retrieving margin reaches the plateau's height."""
        time = 0.0
        while self.measure()["retrieving"] < self.task.plateau:
            gradients = self.gradients()
            speed = max(abs(float(gradients[0][-1])), abs(float(gradients[1])) * float(self.log_rate.detach().exp()))
            step = min(2.0 * self.task.keys, 0.01 / speed)  # stable for the keys' weights, and small for the rest
            self.descend(gradients, step)
            time += step
        return time


def simulated_accuracy(size: int, length: int, tau: float, contexts: int, rng: torch.Generator) -> Tensor:
    """Of the sign of the label coordinate at each distance from 1, with fresh Gaussian keys and random labels."""
    right = torch.zeros(length)
    weights = retention(torch.tensor(-math.log(tau)), length)
    for count in map(len, torch.arange(contexts).split(max(1, 2**22 // (length * size)))):
        keys = torch.randn(count, length, size, generator=rng) / math.sqrt(size)
        labels = torch.randint(2, (count, length), generator=rng) * 2.0 - 1
        # `hidden`'s last coordinate with every key as a query, in linear time.
        right += ((keys @ (keys.mT @ (weights * labels)[..., None]))[..., 0] * labels > 0).sum(0)
    return (right / contexts).flip(0)


def predicted_accuracy(size: int, length: int, tau: float) -> Tensor:
    """The paper's error formula at each distance from 1, for a query of unit norm."""
    alphas = (-torch.arange(1, length + 1, dtype=torch.float64) / tau).exp()
    return torch.special.ndtr(alphas * (size / (alphas.square().sum() - alphas.square())).sqrt())


def reach(accuracies: Tensor) -> int:
    """The number of distances at which three answers in four are right."""
    return int((accuracies >= 0.75).sum())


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
        rng = generator(run)
        at = run["at"]
        if run["panel"] == "plateau":
            learner = Learner(TASK, at, rng)
            history = []
            due = 1.0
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
