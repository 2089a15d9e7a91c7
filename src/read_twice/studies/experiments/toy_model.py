"""The gating paper's one-layer model, simulated, and the paper's formulas for it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


def retention(log_rate: Tensor, length: int) -> Tensor:
    """Of each context position, oldest first."""
    return (-torch.arange(length, 0, -1) * log_rate.exp()).exp()


def hidden(keys: Tensor, labels: Tensor, queries: Tensor, log_rate: Tensor) -> Tensor:
    """[batch, queries, d + 1], from keys [batch, length, d], their labels, and queries [batch, queries, d]."""
    tokens, asked = torch.cat([keys, labels[..., None]], dim=-1), F.pad(queries, (0, 1))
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
        self.task, self.rng = task, rng
        self.base = torch.randint(2, (task.keys,), generator=rng).double() * 2 - 1
        self.readout = torch.zeros(task.keys + 1, dtype=torch.float64, requires_grad=True)
        self.log_rate = torch.tensor(-math.log(alpha) / task.distance, dtype=torch.float64).log().requires_grad_(True)

    def _margins(self, asked: Tensor, is_flipped: Tensor) -> Tensor:
        task, place = self.task, self.task.length - self.task.distance
        shown = (asked[:, None] + torch.arange(task.length) - place) % task.keys
        keys, labels = F.one_hot(shown, task.keys).double(), self.base[shown] * (1 - 2 * is_flipped.double())
        return labels[:, place] * (hidden(keys, labels, keys[:, place, None], self.log_rate)[:, 0] @ self.readout)

    def _population(self) -> tuple[Tensor, Tensor]:
        """The margin and the probability of every key, unflipped and flipped."""
        count, flips = self.task.keys, self.task.flips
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
            margins, weights = self._margins(asked, is_flipped), torch.tensor(1 / batch_size)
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
    right, weights = torch.zeros(length), retention(torch.tensor(-math.log(tau)), length)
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
