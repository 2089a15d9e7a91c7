"""Every token's forget gates, and how long they let each head remember."""

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from read_twice.modeling_gated_ssm.gates import gated_mixers
from read_twice.modeling_gated_ssm.scaling import Gates, dt_projection, find_gates, time_steps
from read_twice.runtime.pretrained import adapters_at_work, evaluating
from read_twice.support.checks import require

CHUNK = 1024
CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by transformers' family

# Gets a layer's index, its log gates [batch, length, heads], and the flags of the real tokens or None.
Listener = Callable[[int, Tensor, Tensor | None], None]


class GateWatcher:
    """Tells a listener the gates of each forward pass until `close`.

    `DataParallel` runs these hooks for each of its replicas, in a thread and on a device of its own.
    """

    def __init__(self, gates: Gates, listener: Listener, training_only: bool = False) -> None:
        self.listener = listener
        self.training_only = training_only
        self.current = threading.local()
        self.handles = self._watch_ours(gates) if gates.is_ours else self._watch_theirs(gates)

    def _watch_ours(self, gates: Gates) -> list[Any]:
        handles = []
        for layer, mixer in zip(gates.layers, gated_mixers(gates.backbone), strict=True):
            last_word = mixer.gate_bias if mixer.token_gate is None else mixer.token_gate
            handles.append(mixer.register_forward_pre_hook(self._note_layout))
            handles.append(last_word.register_forward_hook(partial(self._tell_gate, layer)))
        return handles

    def _watch_theirs(self, gates: Gates) -> list[Any]:
        handles = []
        for layer, mixers in zip(gates.layers, gates.holders(adapters_at_work(gates.model)), strict=True):
            for mixer in mixers:
                projection: Any = dt_projection(mixer)
                handles.append(mixer.register_forward_pre_hook(self._note_mask, with_kwargs=True))
                handles.append(projection.register_forward_hook(partial(self._tell_projected, layer)))
        return handles

    def _note_layout(self, mixer: nn.Module, args: tuple[Any, ...]) -> None:
        self.current.real = args[1].mask

    def _note_mask(self, mixer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.current.mixer = mixer
        self.current.real = kwargs.get("attention_mask")

    def _tell_gate(self, layer: int, gate: nn.Module, args: tuple[Tensor, ...], output: Any) -> None:
        if gate.training or not self.training_only:
            with torch.no_grad():
                log_gate = output.float() if isinstance(output, Tensor) else -output[0] * output[1]  # step and rate
                self.listener(layer, log_gate, self.current.real)

    def _tell_projected(self, layer: int, projection: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        mixer = self.current.mixer
        if mixer.training or not self.training_only:
            with torch.no_grad():
                self.listener(layer, -time_steps(mixer, output) * mixer.A_log.float().exp(), self.current.real)

    def close(self) -> None:
        for handle in self.handles:
            handle.remove()


class DecayMeter:
    """Averages each head's decay over the real tokens of the forward passes made until `close`."""

    def __init__(self, model: nn.Module, training_only: bool = False) -> None:
        gates = find_gates(model)
        self.layers = gates.layers
        self.totals: dict[int, tuple[Tensor, Tensor]] = {}
        self.lock = threading.Lock()
        self.close = GateWatcher(gates, self._add, training_only).close

    def _add(self, layer: int, log_gate: Tensor, real: Tensor | None) -> None:
        real = log_gate.new_ones(log_gate.shape[:2]) if real is None else real.to(log_gate.device)
        decay = -(log_gate * real[..., None]).sum((0, 1))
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


def forget_gates(model: nn.Module, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """The share of its state that each head keeps at each token, from 0 to 1.

    Args:
        model: a GatedSSM, or any transformers model with Mamba-2 or Gated DeltaNet layers, or a wrapper around one.
        input_ids: [batch, length].
        attention_mask: zero at padding, whose gates are 1.

    Returns:
        The gates on the CPU, [batch, length, layers with gates, heads].
    """
    pieces: dict[int, list[Tensor]] = defaultdict(list)
    watcher = GateWatcher(find_gates(model), lambda layer, log_gate, _: pieces[layer].append(log_gate.exp().cpu()))
    try:
        _read_in_pieces(model, input_ids, attention_mask)
    finally:
        watcher.close()
    gates = torch.stack([torch.cat(pieces[layer], dim=1) for layer in sorted(pieces)], dim=2)
    return gates if attention_mask is None else gates.masked_fill(attention_mask.cpu()[..., None, None] == 0, 1)


def memory_lengths(model: nn.Module, input_ids: Tensor) -> Tensor:
    """Each head's effective memory length in tokens, 1 / mean(-log gate): how soon its state fades to 1/e.

    A Gated DeltaNet head also erases what a new key overwrites, which this leaves out.

    Args:
        model: a GatedSSM, or any transformers model with Mamba-2 or Gated DeltaNet layers, or a wrapper around one.
        input_ids: [batch, length], without padding. The mean is over all of them.

    Returns:
        The lengths on the CPU, [layers, heads], with a row for each layer that has gates.
    """
    meter = DecayMeter(model)
    try:
        _read_in_pieces(model, input_ids, None)
        return meter.read()
    finally:
        meter.close()


@torch.no_grad()
def _read_in_pieces(model: nn.Module, input_ids: Tensor, mask: Tensor | None) -> None:
    is_batch = isinstance(input_ids, Tensor) and input_ids.dim() == 2 and input_ids.numel()
    require(is_batch, '`input_ids` must be a tensor of [batch, length], as `return_tensors="pt"` gives.')
    require(mask is None or mask.shape == input_ids.shape, "`attention_mask` must have the shape of `input_ids`.")
    backbone = find_gates(model).backbone
    parameters = inspect.signature(backbone.forward).parameters
    name = next(name for name in CACHE_NAMES if name in parameters)
    input_ids = input_ids.to(backbone.device)
    real = torch.ones_like(input_ids) if mask is None else (mask != 0).to(input_ids)
    positions = (real.cumsum(1) - 1).clamp(min=0)
    cache = None
    with evaluating(backbone):  # gradient checkpointing would drop the cache
        for start in range(0, input_ids.shape[1], CHUNK):
            piece = slice(start, start + CHUNK)
            arguments = {name: cache, "attention_mask": None if mask is None else real[:, : piece.stop]}
            if "position_ids" in parameters:  # Bamba would count from 0 again
                arguments["position_ids"] = positions[:, piece]
            output = backbone(input_ids[:, piece], use_cache=True, return_dict=True, **arguments)
            cache = next(output[key] for key in CACHE_NAMES if key in output)
