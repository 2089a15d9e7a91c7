"""`forget_gates` and `memory_lengths`."""

import pytest
import torch
from helpers import close, tiny, tokens
from hybrid_models import tiny_hybrid

from read_twice import forget_gates, memory_lengths, use_fast_kernels


def test_memory_length_comes_from_the_real_step_sizes():
    model, ids = tiny("ssm"), tokens(1, 1100)
    block = model.model.layers[0]
    dt = block.mixer.in_proj(block.norm(model.model.embed_tokens(ids)))[0, :, -6:]
    decay = torch.nn.functional.softplus(dt + block.mixer.gate_bias.dt_bias) * block.mixer.gate_bias.A_log.exp()
    close(memory_lengths(model, ids)[0], 1 / decay.mean(0))
    close(forget_gates(model, ids)[0, :, 0], (-decay).exp())
    model.scale_decay(0.1)
    close(memory_lengths(model, ids)[0], 10 / decay.mean(0))


@pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_h1"])
def test_the_gates_of_a_padded_row_lie_in_its_columns_in_either_class(family):
    stock = tiny_hybrid(family)
    ours = use_fast_kernels(stock)
    ids = tokens(2, 7)
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1] * 7])
    gates = forget_gates(ours, ids, mask)
    assert gates.shape == (2, 7, len(ours.config.gated_layers), ours.config.num_heads)
    assert (gates[0, :3] == 1).all()
    close(gates[:1, 3:], forget_gates(ours, ids[:1, 3:]))
    close(gates[1:], forget_gates(stock, ids[1:]))
    with pytest.raises(ValueError, match="batch, length"):
        forget_gates(ours, ids[0])
