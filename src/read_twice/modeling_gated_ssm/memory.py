"""How long each gated head remembers, measured on real tokens."""

import inspect
import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from read_twice.modeling_gated_ssm.gates import gated_mixers
from read_twice.modeling_gated_ssm.scaling import Gates, dt_projection, find_gates, time_steps
from read_twice.runtime.pretrained import adapters_at_work

CHUNK = 1024
CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by transformers' family


class DecayMeter:
    """Averages each head's decay over the real tokens of the forward passes made until `close`.

    `DataParallel` runs these hooks for each of its replicas, in a thread and on a device of its own.
    """

    def __init__(self, model: nn.Module, training_only: bool = False) -> None:
        gates = find_gates(model)
        self.layers = gates.layers
        self.training_only = training_only
        self.totals: dict[int, tuple[Tensor, Tensor]] = {}
        self.lock = threading.Lock()
        self.current = threading.local()
        self.handles = self._watch_ours(gates) if gates.is_ours else self._watch_theirs(gates)

    def _watch_ours(self, gates: Gates) -> list[Any]:
        handles = []
        for layer, mixer in zip(gates.layers, gated_mixers(gates.backbone), strict=True):
            handles.append(mixer.register_forward_pre_hook(self._note_layout))
            handles.append(mixer.gate_bias.register_forward_hook(partial(self._add_gate, layer)))
        return handles

    def _watch_theirs(self, gates: Gates) -> list[Any]:
        handles = []
        for layer, mixers in zip(gates.layers, gates.holders(adapters_at_work(gates.model)), strict=True):
            for mixer in mixers:
                projection: Any = dt_projection(mixer)
                handles.append(mixer.register_forward_pre_hook(self._note_mask, with_kwargs=True))
                handles.append(projection.register_forward_hook(partial(self._add_projected, layer)))
        return handles

    def _note_layout(self, mixer: nn.Module, args: tuple[Any, ...]) -> None:
        self.current.real = args[1].real

    def _note_mask(self, mixer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.current.mixer = mixer
        self.current.real = kwargs.get("attention_mask")

    def _add_gate(self, layer: int, gate: nn.Module, args: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
        if gate.training or not self.training_only:
            self._add(layer, *output)

    @torch.no_grad()
    def _add_projected(self, layer: int, projection: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        mixer = self.current.mixer
        if mixer.training or not self.training_only:
            self._add(layer, time_steps(mixer, output), mixer.A_log.float().exp())

    @torch.no_grad()
    def _add(self, layer: int, steps: Tensor, rate: Tensor) -> None:
        real = steps.new_ones(steps.shape[:2]) if self.current.real is None else self.current.real.to(steps.device)
        decay = (steps * real[..., None]).sum((0, 1)) * rate
        count = real.count_nonzero()
        with self.lock:
            if layer in self.totals:
                decays, counts = self.totals[layer]
                decay = decays + decay.to(decays.device)
                count = counts + count.to(counts.device)
            self.totals[layer] = (decay, count)

    def read(self) -> Tensor:
        """Memory lengths [gated layers, heads] since the last reading: the tokens over which a state fades to 1/e."""
        totals = self.totals
        self.totals = {}
        return torch.stack([(count / decay).cpu() for _, (decay, count) in sorted(totals.items())])

    def close(self) -> None:
        for handle in self.handles:
            handle.remove()


@torch.no_grad()
def memory_lengths(model: nn.Module, input_ids: Tensor) -> Tensor:
    """Each head's effective memory length in tokens, 1 / mean(dt exp(A_log)): how soon its state fades to 1/e.

    A Gated DeltaNet head also erases what a new key overwrites, which this leaves out.

    Args:
        model: a GatedSSM, or any transformers model with Mamba-2 or Gated DeltaNet layers, or a wrapper around one.
        input_ids: [batch, length], without padding. The mean is over all of them.

    Returns:
        The lengths on the CPU, [layers, heads], with a row for each layer that has gates.
    """
    backbone = find_gates(model).backbone
    training = [module for module in backbone.modules() if module.training]
    meter = DecayMeter(model)
    try:
        backbone.eval()  # gradient checkpointing would drop the cache
        _read_in_pieces(backbone, input_ids.to(backbone.device))
        return meter.read()
    finally:
        meter.close()
        for module in training:
            module.training = True


def _read_in_pieces(backbone: nn.Module, input_ids: Tensor) -> None:
    parameters = inspect.signature(backbone.forward).parameters
    name = next(name for name in CACHE_NAMES if name in parameters)
    cache = None
    positions = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
    for piece, places in zip(input_ids.split(CHUNK, dim=1), positions.split(CHUNK, dim=1), strict=True):
        arguments = {"position_ids": places} if "position_ids" in parameters else {}  # Bamba would count from 0 again
        output = backbone(piece, use_cache=True, return_dict=True, **arguments, **{name: cache})
        cache = next(output[key] for key in CACHE_NAMES if key in output)
