"""Starts a new model with a rough induction circuit: find the token that came after this one before, and repeat it.

Large models learn that in pretraining. Small ones, given minutes, do not, and then no name is ever copied from a pool.
The idea is mimetic initialisation (Trockman and others, 2024). Every weight is still trained.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel


@torch.no_grad()
def wire_induction(model: PreTrainedModel) -> None:
    """For the shapes of the small recipe. Blocks outside the circuit start silent, so that they drown nothing."""
    model.model.embed_tokens.weight.normal_(std=0.3)
    model.model.norm.weight.fill_(0.05)  # keeps the tied head's first logits small
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weight.zero_()
    {"gated_ssm": _wire_ssm, "jrt": _wire_jrt, "llama": _wire_transformer}[model.config.model_type](model)


def _rotation(size: int) -> Tensor:
    return torch.nn.init.orthogonal_(torch.empty(size, size))


def _wire_ssm(model: PreTrainedModel) -> None:
    """In every third layer, B is the last token's C, and the gates forget more slowly."""
    for mixer in (block.mixer for block in model.model.layers[::3]):
        gate, values, b, c, _ = mixer.in_proj.weight.split([mixer.conv_parts[0], *mixer.conv_parts, mixer.heads])
        gate.mul_(8)  # so that silu passes some channels instead of flipping signs
        c.copy_(b)
        for taps, place in zip(mixer.conv1d.weight.zero_().split(mixer.conv_parts), (-1, -2, -1), strict=True):
            taps[..., place] = 1
        mixer.D.zero_()
        mixer.gate_bias.A_log.sub_(2)
        mixer.out_proj.weight.copy_(2 * values.T)


def _wire_match(attention: Any, queries: Tensor, previous: Tensor, gain: float = 0.7) -> None:
    """Queries see a token, and keys the token before, which the first layer wrote under the rotation `previous`."""
    attention.q_proj.weight.copy_(queries)
    attention.k_proj.weight.copy_(queries @ previous.T)
    for projection in (attention.v_proj, attention.o_proj):
        projection.weight.copy_(gain * torch.eye(len(previous)))


def _slow_pairs(config: PreTrainedConfig) -> Tensor:
    """A map onto the rotary pairs that hardly turn."""
    half = config.head_dim // 2
    return 1.8 * (torch.arange(config.hidden_size) % half >= half // 2).float().diag()


def _wire_transformer(model: PreTrainedModel) -> None:
    """The first layer's biases make its rotary scores peak one token back."""
    first, second = (layer.self_attn for layer in model.model.layers[:2])
    rates, previous = model.model.rotary_emb.inv_freq[:8], _rotation(model.config.hidden_size)
    q, k = (part.bias.view(-1, 2, first.head_dim // 2)[..., : len(rates)] for part in (first.q_proj, first.k_proj))
    k[:, 0], q[:, 0], q[:, 1] = 6, 6 * rates.cos(), -6 * rates.sin()
    first.v_proj.weight.copy_(0.5 * torch.eye(len(previous)))
    first.o_proj.weight.copy_(0.5 * previous)
    _wire_match(second, _slow_pairs(model.config), previous)


def _wire_jrt(model: PreTrainedModel) -> None:
    """The first layer's convolution is a shift: silu(x) - silu(-x) is x."""
    (conv, *others), size = (block.mixer for block in model.model.layers), model.config.hidden_size
    previous, signed = _rotation(size), torch.cat([torch.eye(size), -torch.eye(size)])
    (inputs, gates), (_, gate_bias) = conv.in_proj.weight.chunk(2), conv.in_proj.bias.chunk(2)
    inputs.copy_(0.5 * signed)
    gates.zero_()
    gate_bias.fill_(1)
    conv.conv.weight.zero_()[..., -2] = 1
    conv.out_proj.weight.copy_(0.5 * previous @ signed.T)
    for mixer, kind in zip(others, model.config.layer_types[1:], strict=True):
        if kind == "sliding_attention":
            _wire_match(mixer, _slow_pairs(model.config), previous, 0.5)
        else:
            _wire_match(mixer, 2 * _rotation(size)[: mixer.q_proj.out_features], previous)
            mixer.encoder_k_proj.weight.copy_(mixer.k_proj.weight)
            mixer.encoder_v_proj.weight.copy_(mixer.v_proj.weight)
