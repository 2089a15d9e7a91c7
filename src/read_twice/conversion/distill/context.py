"""What a student has read before a piece that it is trained on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from read_twice.core.layout import Layout
from read_twice.modeling_jrt.model import JRTCache, JRTForCausalLM
from read_twice.modeling_jrt.prefix import set_prefix
from read_twice.state.layers import HybridState

Written = dict[int, tuple[Tensor, ...]]  # for each layer with a branch: its input, keys and values


@dataclass
class Context:
    """Tokens that went through the trunk once, without gradients.

    Only the branches' states are computed again for each piece. So a step costs little more than the piece's own
    tokens, and its loss still reaches the encoder and the decoder that wrote those states.
    """

    ids: Tensor
    prefix: int
    cache: JRTCache
    written: Written

    @classmethod
    @torch.no_grad()
    def read(cls, student: JRTForCausalLM, ids: Tensor, prefix: int) -> "Context":
        cache = JRTCache()
        return cls(ids, prefix, cache, _run(student, ids, cache, prefix_lengths=[prefix])[1])

    def extend(self, student: JRTForCausalLM, ids: Tensor) -> "tuple[Tensor, Context]":
        """The last hidden states of the next tokens, and the context that includes them."""
        cache, layout = self.cache.detach(), Layout(1, len(self.ids), ids.new_zeros(1))
        set_prefix(layout, ids.new_tensor([self.prefix]), student.config.encoder_length)
        for index, parts in self.written.items():
            state = cache.snapshot and cache.snapshot.states[index]
            assert isinstance(state, HybridState)
            branch = student.model.layers[index].mixer.branch.read(*parts, layout)
            cache.replace_layer(index, state._replace(branch=branch))
        hidden, new = _run(student, ids, cache)
        written = {i: tuple(torch.cat(pair, 1) for pair in zip(self.written[i], new[i], strict=True)) for i in new}
        return hidden, Context(torch.cat([self.ids, ids]), self.prefix, cache.detach(), written)


def _run(student: JRTForCausalLM, ids: Tensor, cache: JRTCache, **options: Any) -> tuple[Tensor, Written]:
    branches = {block.mixer.branch: index for index, block in enumerate(student.model.layers) if block.mixer.branch}
    written: Written = {}

    def note(branch: Any, args: tuple[Any, ...]) -> None:
        written[branches[branch]] = args[0].x.detach(), args[0].k.detach(), args[0].v.detach()

    hooks = [branch.register_forward_pre_hook(note) for branch in branches]
    try:
        return student.model(ids[None], cache=cache, **options).last_hidden_state[0], written
    finally:
        for hook in hooks:
            hook.remove()
