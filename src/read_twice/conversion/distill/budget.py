"""What the stages of distillation share: an allowance of time or tokens, and learning rates that follow it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import reduce
from torch import Tensor, nn
from tqdm.auto import tqdm

WARM_UP = 0.03  # of a stage


@dataclass(frozen=True)
class ComputeBudget:
    """Exactly one of the two is set."""

    seconds: float | None = None
    tokens: float | None = None

    def share(self, fraction: float) -> "ComputeBudget":
        return ComputeBudget(self.seconds and self.seconds * fraction, self.tokens and self.tokens * fraction)


class Meter:
    """Counts what a stage has spent, and shows it. Every process calls `add` equally often, and all stop together."""

    def __init__(self, budget: ComputeBudget, title: str, seconds: float = 0, tokens: float = 0) -> None:
        self.budget = budget
        self.seconds = seconds
        self.tokens = tokens
        self.clock = time.monotonic()
        shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        hidden = not PartialState().is_main_process
        self.bar = tqdm(desc=title, total=1, initial=self.progress, bar_format=shape, disable=hidden, mininterval=5)

    @property
    def progress(self) -> float:
        used = self.seconds / self.budget.seconds if self.budget.seconds else self.tokens / (self.budget.tokens or 1)
        return min(1.0, used)

    @property
    def rate(self) -> float:
        """The learning rate as a share of its peak: a short rise, then a straight fall."""
        return min(0.1 + self.progress / WARM_UP, 1.02 - self.progress)

    def add(self, tokens: int, loss: float) -> None:
        state = PartialState()
        before = self.clock
        self.clock = time.monotonic()
        seconds, mean_tokens, loss = reduce(
            torch.tensor([self.clock - before, tokens, loss], device=state.device)
        ).tolist()
        self.seconds, self.tokens = self.seconds + seconds, self.tokens + round(mean_tokens * state.num_processes)
        self.bar.set_postfix(tokens=f"{self.tokens:,.0f}", loss=f"{loss:.3f}", refresh=False)
        self.bar.update(self.progress - self.bar.n)
        if self.progress == 1:
            self.bar.close()


def parameter_groups(branches: nn.Module, rate: float, quicker: float) -> list[dict[str, Any]]:
    """Biases and the gates' few evidence weights learn `quicker` times as fast: each has far to go."""
    quick: dict[bool, list[Tensor]] = {True: [], False: []}
    for name, parameter in branches.named_parameters():
        quick["evidence" in name or "bias" in name].append(parameter)
    rates = {True: quicker * rate, False: rate}
    return [{"params": quick[kind], "lr": rates[kind], "initial_lr": rates[kind]} for kind in quick]


def average_gradients(parameters: Iterable[Tensor]) -> None:
    if PartialState().num_processes > 1:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        means = reduce(torch.cat([gradient.flatten() for gradient in gradients]))
        for gradient, mean in zip(gradients, means.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(mean.view_as(gradient))
