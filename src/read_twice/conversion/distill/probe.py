"""Runs a trunk with both full and window attention at hand, and finds the layers whose long range recall needs."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from accelerate import PartialState
from torch import Tensor, nn
from torch.nn import functional as F

from read_twice.conversion.distill.budget import Meter, average_gradients
from read_twice.conversion.distill.examples import Examples
from read_twice.modeling_jrt.distilled import Heads, HybridAttention
from read_twice.modeling_jrt.model import JRTForCausalLM
from read_twice.runtime.block import Mixed
from read_twice.runtime.labels import IGNORE
from read_twice.runtime.layout import Layout


class ProbedAttention(NamedTuple):
    """One layer's softmax attention before its output projection, [1, tokens, heads, width]."""

    heads: Heads
    full: Tensor
    windowed: Tensor
    sink_share: Tensor


Choice = Callable[[int, ProbedAttention], Tensor]


class _ProbedMixer(nn.Module):
    def __init__(self, mixer: HybridAttention, index: int, choose: Choice) -> None:
        super().__init__()
        self.mixer = mixer
        self.index = index
        self.choose = choose

    def forward(self, x: Tensor, layout: Layout, state: None) -> Mixed:
        heads = self.mixer.heads(x)
        full = self.mixer.exact(heads, layout, None, window=layout.length)
        windowed = self.mixer.exact(heads, layout, None, self.mixer.window)
        chosen = self.choose(self.index, ProbedAttention(heads, full.output, windowed.output, windowed.sink_share))
        return Mixed(self.mixer.o_proj(chosen.flatten(2).to(x.dtype)), windowed.state, None)


def probe(model: JRTForCausalLM, ids: Tensor, choose: Choice) -> Tensor:
    """The last hidden states of one sequence, when layer i goes on with `choose(i, attention)`."""
    with ExitStack() as restore:
        for index, block in enumerate(model.model.layers):
            restore.callback(setattr, block, "mixer", block.mixer)
            block.mixer = _ProbedMixer(block.mixer, index, choose)
        return model.model(ids[None].to(model.device), prefix_lengths=[0], use_cache=False).last_hidden_state[0]


PENALTY = 0.02  # in nats an answer token, for each layer with full attention
LEARNING_RATE = 0.1


def rank_layers(model: JRTForCausalLM, examples: Examples, meter: Meter, seed: int) -> list[int]:
    """The layers of a window-only model, most needed first.

    Each gets a gate between its window and full attention, learned on recall examples under an L1 penalty. Attention
    maps would miss the early layers, which never look at the answer but tell later ones where it is.
    """
    gates = torch.full((model.config.num_hidden_layers,), 0.8, device=model.device, requires_grad=True)
    optimizer = torch.optim.Adam([gates], LEARNING_RATE, betas=(0.7, 0.95))
    history = torch.zeros_like(gates)
    for step in itertools.count():
        ids, _, labels = examples.recall(f"layers {seed} {PartialState().process_index} {step}")
        assert labels is not None
        hidden = probe(model, ids, lambda index, seen: torch.lerp(seen.windowed, seen.full, gates[index]))
        targets = labels[1:].to(model.device)
        loss = F.cross_entropy(model.lm_head(hidden[:-1][targets != IGNORE]).float(), targets[targets != IGNORE])
        (loss + PENALTY * gates.sum()).backward()
        average_gradients([gates])
        optimizer.step()
        optimizer.zero_grad()
        history += gates.detach().clamp_(0, 1)
        meter.add(len(ids), loss.item())
        if meter.progress == 1:
            break
    return history.argsort(descending=True, stable=True).tolist()
