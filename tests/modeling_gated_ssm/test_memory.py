"""`memory_lengths`."""

import torch
from helpers import close, tiny, tokens

from read_twice import memory_lengths


def test_memory_length_comes_from_the_real_step_sizes():
    model, ids = tiny("ssm"), tokens(1, 1100)
    block = model.model.layers[0]
    dt = block.mixer.in_proj(block.norm(model.model.embed_tokens(ids)))[0, :, -6:]
    decay = torch.nn.functional.softplus(dt + block.mixer.gate_bias.dt_bias) * block.mixer.gate_bias.A_log.exp()
    close(memory_lengths(model, ids)[0], 1 / decay.mean(0))
    model.scale_decay(0.1)
    close(memory_lengths(model, ids)[0], 10 / decay.mean(0))
