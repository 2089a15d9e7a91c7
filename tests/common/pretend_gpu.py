"""Runs the models on a device that computes on the CPU, but refuses what a GPU refuses. Run it as a script.

It takes torch's spare device type, which lasts for the process. Its tensors do not mix with the CPU's, cannot become
arrays, and need a generator of their own device.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import KINDS, byte_tokenizer, close, text_model, tokens
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import read_twice
from read_twice.conversion.quantize import quantize
from read_twice.server import service
from read_twice.server.job import Channel
from read_twice.server.requests import ChatRequest
from read_twice.server.settings import ServerSettings

NAME = "pretend"
aten = torch.ops.aten
TAKES_CPU_INDICES = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
device_generators = {}  # by address


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=f"{NAME}:0", **layout)
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return compute(operator, args, kwargs or {})

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.held.tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    # torch builds tensors from Python's values outside the dispatcher, so those start on the CPU.
    def new_tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype or self.dtype, device=self.device)

    def __getitem__(self, index):
        return super().__getitem__(without_lists(index))

    def __setitem__(self, index, value):
        super().__setitem__(without_lists(index), value if torch.is_tensor(value) else self.new_tensor(value))


def without_lists(index):
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(torch.tensor(part) if isinstance(part, list | tuple) else part for part in parts)


def is_on_device(value):
    return isinstance(value, OnDevice)


def compute(operator, args, kwargs):
    operands = [each for each in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(each)]
    reads_the_device = any(map(is_on_device, operands))
    if operator in TAKES_CPU_INDICES:
        operands = [args[0], *args[2:3]]
    has_cpu_operand = any(each.dim() and not is_on_device(each) for each in operands)
    if reads_the_device and has_cpu_operand and operator is not aten.copy_.default:
        raise RuntimeError(f"{operator} got tensors on two devices.")

    target = kwargs.get("device")
    writes_the_device = reads_the_device if target is None else torch.device(target).type == NAME
    generator = kwargs.get("generator")
    if generator is not None and (generator._cdata in device_generators) != writes_the_device:
        raise RuntimeError(f"{operator} got a generator of another device.")
    if target is not None and writes_the_device:
        kwargs = kwargs | {"device": torch.device("cpu")}
    plain_args, plain_kwargs = pytree.tree_map_only(OnDevice, lambda each: each.held, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    if operator._schema.is_mutable and "out" not in kwargs:
        return args[0]
    return pytree.tree_map_only(torch.Tensor, OnDevice, result) if writes_the_device else result


class Factories(TorchDispatchMode):
    """Sees the calls that make a tensor from none."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return compute(operator, args, kwargs or {})


def through_the_cpu(factory):
    def make(values, dtype=None, device=None, **options):
        if device is not None and torch.device(device).type == NAME:
            return factory(values, dtype=dtype, **options).to(device)
        return factory(values, dtype=dtype, device=device, **options)

    return make


def new_generator(device):
    generator = torch.Generator()
    device_generators[generator._cdata] = generator
    return generator


def install():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]
    torch.tensor = through_the_cpu(torch.tensor)
    torch.as_tensor = through_the_cpu(torch.as_tensor)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    service.torch = mock.Mock(wraps=torch, Generator=new_generator)


TOKENIZER = byte_tokenizer(chat=True)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}


def check_the_rules():
    ones = torch.ones(2, device=NAME)
    for mistake in (
        lambda: ones + torch.ones(2),
        lambda: torch.ones(2)[ones.long()],
        lambda: torch.empty(2).exponential_(generator=new_generator(NAME)),
        ones.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()


def check_the_model(model, folder):
    ids = tokens(2, 6)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    labels = ids.masked_fill(torch.arange(6) < 4, -100)
    expected = model(ids, mask, labels=labels).loss
    model.to(NAME)
    ids, mask, labels = (each.to(NAME) for each in (ids, mask, labels))
    close(model(ids, mask, labels=labels).loss.cpu(), expected, 0.05)
    model.generate(ids, attention_mask=mask, max_new_tokens=2, do_sample=True, pad_token_id=0)
    cache = model(ids[:1], prefix_lengths=torch.tensor([3])).cache
    cache.layers[0].mul_(0.5)
    cache.save(folder / "state", overwrite=True)
    model(ids[:1, :1], cache=type(cache).load(folder / "state"))


def check_the_applications(model):
    read_twice.scale_decay(model, 0.5)
    assert read_twice.forget_gates(model, tokens(1, 4), torch.tensor([[0, 1, 1, 1]])).is_cpu
    read_twice.Reader(model, TOKENIZER, "Abel has locker 7.").ask("Who has locker 7?", max_new_tokens=2)
    model.generate(tokens(1, 4).to(NAME), max_new_tokens=2, num_beams=2, pad_token_id=0)
    with mock.patch.multiple(service, load_model=lambda *_, **__: model, load_tokenizer=lambda *_, **__: TOKENIZER):
        served = service.Service(ServerSettings("model"))
    events = []
    for fields in (
        {"presence_penalty": 1, "logit_bias": {"5": 1}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}},
        {"tools": [WEATHER], "tool_choice": "required"},
    ):
        body = {"messages": [{"role": "user", "content": "Weather?"}], "max_tokens": 4, "temperature": 0.7} | fields
        served.start(ChatRequest.read(json.dumps(body).encode()).jobs()[0], Channel(events.append), lambda: None)
    assert len(served.batch.rows) == 3, events
    while served.batch.rows:
        served.batch.step()
    for event in events:
        if isinstance(event, Exception):
            raise event


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    models = {kind: text_model(kind) for kind in KINDS} | {"int8": quantize(text_model("ssm"), "int8")}
    install()
    with Factories(), torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        check_the_rules()
        for kind, model in models.items():
            print(kind, file=sys.stderr)
            check_the_model(model, Path(scratch))
        check_the_applications(models["mixed"])
