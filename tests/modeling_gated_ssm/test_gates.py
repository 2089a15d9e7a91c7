"""The gates' offset, and `scale_decay`."""

import math

import pytest
import torch
from helpers import close, tiny
from transformers import AutoModelForCausalLM


def rates(model):
    return torch.stack([block.mixer.gate_bias.A_log.detach() for block in model.model.layers])


def test_the_offset_shifts_the_initial_gates():
    close(rates(tiny("ssm", gate_offset=1.5)) - rates(tiny("ssm", gate_offset=0.0)), torch.full((2, 6), 1.5))


def test_scales_compound_and_apply_once_across_saving(tmp_path):
    model = tiny("ssm")
    model.scale_decay(0.5)
    model.scale_decay(0.1, layers=-1, heads=[0, 2])
    expected = torch.tensor([[0.5] * 6, [0.05, 0.5, 0.05, 0.5, 0.5, 0.5]])
    model.save_pretrained(tmp_path)
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        close(rates(each) - rates(tiny("ssm")), expected.log())
        close(torch.tensor(each.config.decay_scales), expected)


@pytest.mark.parametrize("arguments", [{"scale": 0}, {"scale": math.inf}, {"layers": [2]}, {"heads": []}], ids=str)
def test_a_bad_scale_changes_nothing(arguments):
    model = tiny("ssm")
    with pytest.raises(ValueError, match=next(iter(arguments))):
        model.scale_decay(**{"scale": 0.5} | arguments)
    assert model.config.decay_scales is None
    assert torch.equal(rates(model), rates(tiny("ssm")))
