"""A cheap identity for a model, so that no other model continues its states.

The hash is kept for each model, and made again only when the model has changed. Most changes show in a tensor's address
or version. Writes through `.data` and fused optimisers do not, so a few values of each weight are compared as well.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers import PreTrainedModel


class Stored(NamedTuple):
    """Weights that are costly to look at: offloaded, or packed by a quantiser. `key` changes when they are replaced."""

    key: Hashable
    load: Callable[[], list[Tensor]]


Scalings = tuple[float, ...]  # of a layer's active adapters
Weight = Tensor | Stored | Scalings


@dataclass
class Weights:
    """In the order of the modules. Names play no part, so PEFT's idle wrappers do not count.

    Attributes:
        parameters: the parameters, and the active adapters with their scalings.
        packed: quantised weights that are not parameters.
        adapters: for each adapted layer, which adapters are at work in it.
    """

    parameters: list[Weight] = field(default_factory=list)
    packed: list[Weight] = field(default_factory=list)
    adapters: list[Hashable] = field(default_factory=list)

    @classmethod
    def of(cls, model: nn.Module) -> "Weights":
        weights = cls()
        weights._add(model)
        return weights

    # These read the modules' own dictionaries: `nn.Module.__getattr__` would cost more than all the rest.
    def _add(self, module: nn.Module) -> None:
        for name, parameter in module._parameters.items():
            if parameter is not None:
                self.parameters += _parts_of(module, name, parameter)
        if "weight" not in module._parameters:
            self.packed += _packed_weights(module)
        if hasattr(type(module), "adapter_layer_names"):
            return self._add_adapted(module)
        for child in module._modules.values():
            if child is not None:
                self._add(child)

    def _add_adapted(self, layer: Any) -> None:
        """One of PEFT's layers, which holds its adapters in tables by name."""
        merged = tuple(getattr(layer, "merged_adapters", ()))
        active = [] if layer.disable_adapters or merged else layer.active_adapters
        for name, child in layer.named_children():
            if name not in layer.adapter_layer_names:
                self._add(child)
                continue
            for adapter in (adapter for key, adapter in child.items() if key in active):
                self.parameters.append(adapter) if isinstance(adapter, Tensor) else self._add(adapter)
        scaling = getattr(layer, "scaling", None)
        scalings = tuple(scaling[key] for key in active if key in scaling) if isinstance(scaling, dict) else ()
        if scalings:
            self.parameters.append(scalings)
        if active or merged:
            self.adapters.append((tuple(active), merged, scalings))


def _parts_of(module: nn.Module, name: str, tensor: Tensor) -> list[Weight]:
    if not tensor.is_meta:
        return [tensor] if type(tensor) is nn.Parameter else [*plain_tensors(tensor)]
    offloaded = getattr(module.__dict__.get("_hf_hook"), "weights_map", None)
    return [tensor] if offloaded is None else [Stored((id(offloaded), name), lambda: plain_tensors(offloaded[name]))]


def plain_tensors(tensor: Any) -> list[Tensor]:
    """The ordinary tensors inside a shard of FSDP2's, or inside one of torchao's."""
    if hasattr(tensor, "to_local"):
        return plain_tensors(tensor.detach().to_local())
    if hasattr(tensor, "__tensor_flatten__"):
        return [part for name in tensor.__tensor_flatten__()[0] for part in plain_tensors(getattr(tensor, name))]
    return [tensor]


def _packed_weights(module: nn.Module) -> list[Weight]:
    """torch's own quantised modules keep weights in script objects. GPTQ's, AWQ's and the like keep them in buffers."""
    if type(module).__module__.startswith("torch.ao."):
        holders = tuple(id(value) for value in module.__dict__.values() if isinstance(value, torch.ScriptObject))
        return [Stored(holders, partial(_unpacked, module))] if holders else []
    if not module._buffers:
        return []
    kept = {name: t for name, t in module._buffers.items() if name not in module._non_persistent_buffers_set}
    if not any("weight" in name for name in kept):
        return []
    return [part for name, t in kept.items() if t is not None for part in _parts_of(module, name, t)]


def _unpacked(module: nn.Module) -> list[Tensor]:
    return [leaf.dequantize() for leaf in pytree.tree_leaves(module.state_dict()) if isinstance(leaf, Tensor)]


WHOLE = 4096  # tensors up to this size are hashed and compared whole
SAMPLES = 509  # hashed of each larger one; a prime, so that the stride rarely lines up with a row
SPOTS = 7  # compared of each larger one


class Identity(NamedTuple):
    """Which model this is.

    Attributes:
        fingerprint: the hash of the architecture, the decay scales, and a sample of every weight and active adapter.
        first_fingerprint: that of the first release, which missed quantised weights that are not parameters.
        settings: all that the fingerprint covers but the weights' values.
    """

    fingerprint: str
    first_fingerprint: str
    settings: Hashable


class _Known(NamedTuple):
    identity: Identity
    stamps: list[Hashable]
    spots: list[Tensor]


_known: "WeakKeyDictionary[PreTrainedModel, _Known]" = WeakKeyDictionary()


def fingerprint(model: PreTrainedModel) -> str:
    return identify(model).fingerprint


@torch.no_grad()
def identify(model: PreTrainedModel, compares_values: bool = True) -> Identity:
    """The model's identity as it is now. Without `compares_values`, an unchanged model never waits for a GPU."""
    weights = Weights.of(model)
    config = model.config
    fields = getattr(config, "fingerprint_fields", ())  # the studies also name other people's models
    architecture = json.dumps([config.model_type, *(getattr(config, name) for name in fields)], sort_keys=True)
    settings = (architecture, tuple(weights.adapters))
    everything = weights.parameters + weights.packed
    stamps = [_stamp(weight) for weight in everything]
    known = _known.get(model)
    looks_unchanged = known is not None and known.identity.settings == settings and known.stamps == stamps
    if known is not None and looks_unchanged and not compares_values:
        return known.identity
    spots = _spots(everything)
    if known is not None and looks_unchanged and all(map(torch.equal, spots, known.spots)):
        return known.identity
    identity = Identity(*_hashes(architecture, weights), settings)
    _known[model] = _Known(identity, stamps, spots)
    return identity


def _stamp(weight: Weight) -> Hashable:
    if isinstance(weight, Tensor):
        return weight.data_ptr(), weight.dtype, weight.is_inference() or weight._version
    return weight.key if isinstance(weight, Stored) else weight


def _spots(weights: Sequence[Weight]) -> list[Tensor]:
    """A few values of each weight that is at hand, as one tensor for each device and type."""
    groups = defaultdict(list)
    for weight in weights:
        if isinstance(weight, Tensor) and not weight.is_meta:
            size = weight.numel()
            if size > WHOLE and weight.is_contiguous():
                spot = weight.as_strided((SPOTS,), (size // SPOTS + 1,))
            else:
                spot = weight if weight.dim() == 1 else _sample(weight)
            groups[weight.device, weight.dtype].append(spot)
    return [torch.cat(group) for group in groups.values()]


def _hashes(architecture: str, weights: Weights) -> tuple[str, str]:
    """With and without the packed weights. Saved states depend on every detail of this."""
    # Through JSON, 1 and 1.0 are one number, as they are to the model.
    digest = hashlib.sha256(repr(json.loads(architecture, parse_int=float)).encode())
    digest.update(_sampled_bytes(weights.parameters))
    first = digest.hexdigest()[:32]
    digest.update(_sampled_bytes(weights.packed))
    return digest.hexdigest()[:32], first


def _sampled_bytes(weights: Sequence[Weight]) -> bytes:
    samples = [_sample(tensor).float() for weight in weights for tensor in _as_tensors(weight)]
    return torch.cat([sample.to(samples[0].device) for sample in samples]).cpu().numpy().tobytes() if samples else b""


def _as_tensors(weight: Weight) -> list[Tensor]:
    if isinstance(weight, Stored):
        return weight.load()
    return [weight if isinstance(weight, Tensor) else torch.tensor(weight, dtype=torch.float32)]


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    return flat if flat.numel() <= WHOLE else flat[:: flat.numel() // SAMPLES]
