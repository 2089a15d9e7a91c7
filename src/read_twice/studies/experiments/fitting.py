"""Trains on generated batches. `Trainer` would spread one run over all processes; here each has its own."""

import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import trange
from transformers import PreTrainedModel

from read_twice.configuration.base import has_encoder
from read_twice.studies.runner import Row
from read_twice.support.files import staged
from read_twice.training.muon import Muon

SECONDS_BETWEEN_CHECKPOINTS = 120
TOKENS_AT_ONCE = 2**15  # in testing


class Batch(NamedTuple):
    """`answers[:, i]` is wanted at the last `answers.shape[1]` positions of `ids`, in turn."""

    ids: Tensor
    answers: Tensor

    @classmethod
    def of(cls, prompts: Tensor, answers: Tensor) -> "Batch":
        return cls(torch.cat([prompts, answers[:, :-1]], dim=1), answers)


def generator(*names: Any) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(names).encode()))


def _logits(model: PreTrainedModel, ids: Tensor, count: int) -> Tensor:
    """An encoder reads up to the position that gives the first answer."""
    prefix = [ids.shape[1] - count + 1] * len(ids)
    options = {"prefix_lengths": prefix} if has_encoder(model.config) else {}
    return model(ids.to(model.device), use_cache=False, logits_to_keep=count, **options).logits


@torch.no_grad()
def best_tokens(model: PreTrainedModel, ids: Tensor, count: int) -> Tensor:
    parts = ids.split(max(1, TOKENS_AT_ONCE // ids.shape[1]))
    return torch.cat([_logits(model, part, count).argmax(-1).cpu() for part in parts])


def accuracy(model: PreTrainedModel, batch: Batch) -> float:
    """The share of rows whose greedy answer is right in every token."""
    return (best_tokens(model, batch.ids, batch.answers.shape[1]) == batch.answers).all(1).float().mean().item()


@dataclass(frozen=True)
class Fitting:
    """The rate rises for 5% of the steps, and falls to nothing over the last 30%."""

    steps: int
    batch_size: int
    rate: float
    muon: bool = False
    probes: int = 20

    def run(
        self,
        model: PreTrainedModel,
        draw: Callable[[torch.Generator, int], Batch],
        seed: int,
        checkpoint: Path,
        probe: Callable[[], Row] = dict,
        before_step: Callable[[float], None] | None = None,
    ) -> list[Row]:
        """The `probes` results of `probe`, each with its step. `before_step` gets the progress."""
        model.to(PartialState().device)
        optimizer = (
            Muon(model, self.rate) if self.muon else torch.optim.AdamW(model.parameters(), self.rate, weight_decay=0)
        )
        done = 0
        history = []
        saved = time.monotonic()
        if checkpoint.exists():
            state = torch.load(checkpoint, "cpu", weights_only=True)
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            model.config.decay_scales, done, history = state["decay_scales"], state["step"], state["history"]
        hidden = not PartialState().is_main_process
        for step in trange(done + 1, self.steps + 1, leave=False, disable=hidden, mininterval=5, desc=checkpoint.stem):
            if before_step is not None:
                before_step(step / self.steps)
            for group in optimizer.param_groups:
                group["lr"] = self.rate * min(1, step / self.steps / 0.05, (self.steps + 1 - step) / self.steps / 0.3)
            ids, answers = draw(generator("training", seed, step), self.batch_size)
            logits = _logits(model.train(), ids, answers.shape[1])
            F.cross_entropy(logits.flatten(0, 1), answers.flatten().to(logits.device)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step * self.probes // self.steps > (step - 1) * self.probes // self.steps:
                model.eval()
                history.append({"step": step} | probe())
            if time.monotonic() - saved >= SECONDS_BETWEEN_CHECKPOINTS:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "history": history}
                with staged(checkpoint) as draft:
                    torch.save(
                        state | {"step": step, "decay_scales": getattr(model.config, "decay_scales", None)}, draft
                    )
                saved = time.monotonic()
        model.eval()
        return history
