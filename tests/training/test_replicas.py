"""With several GPUs and no launcher, Trainer runs copies of the model in threads. These are made as torch does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import FIXTURES, close, tiny, tokens

from read_twice import JRTForCausalLM, memory_lengths
from read_twice.modeling_gated_ssm.memory import DecayMeter

IDS = tokens(2, 9)
LABELS = IDS.masked_fill(torch.arange(9) < 4, -100)


def replica_of(module):
    replica = module._replicate_for_data_parallel()
    replica._modules = {name: child and replica_of(child) for name, child in module._modules.items()}
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.clone())
    return replica


def test_replicas_give_the_models_gradients(model):
    losses = (each.train()(IDS, labels=LABELS).loss for each in (model, replica_of(model)))
    for found, expected in zip(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses), strict=True):
        close(found, expected)


def test_the_meter_keeps_replicas_apart():
    model = tiny("ssm")
    expected, meter = memory_lengths(model, IDS), DecayMeter(model)
    rows = [torch.nn.functional.pad(row[None], (0, pads)) for row, pads in zip(IDS, (0, 5), strict=True)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda row: replica_of(model).train()(row, row != 0), rows * 8))
    close(meter.read(), expected)


@pytest.mark.parametrize("is_replica", [False, True])
def test_left_padding_ends_with_training_on_unpadded_prompts(is_replica):
    model = JRTForCausalLM.from_pretrained(FIXTURES / "jrt-tiny")
    model(IDS, labels=LABELS)
    assert model.generation_config.prefix_strategy == "left_pad"
    (replica_of(model.train()) if is_replica else model.train())(IDS, labels=LABELS).loss.backward()
    assert model.generation_config.prefix_strategy == "none"
