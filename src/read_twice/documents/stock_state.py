"""The cache of one of transformers' own hybrid classes as a value. transformers writes to its caches in place.

In a file, its tensors have these shapes after the batch:

    layers.{i}.conv             [channels, kernel], the convolution's last inputs
    layers.{i}.recurrent        [heads, width, state size], or for the delta rule [heads, key width, value width]
    layers.{i}.keys, .values    [key-value heads, tokens, width]

The metadata `config` has the config's fields that bear on the state. Those that the loading model also has must be
equal, so a transformers release that adds a field still opens the file.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache, PreTrainedConfig

from read_twice.support.checks import require
from read_twice.support.settings import differences

# By `model_type`, the classes whose caches are known. Those that read images count positions otherwise.
STOCK_HYBRIDS = (
    "mamba2", "granitemoehybrid", "falcon_h1", "nemotron_h", "bamba", "zamba2", "qwen3_next", "qwen3_5_text",
    "qwen3_5_moe_text",
)  # fmt: skip
GROWING = ("keys", "values")  # [batch, heads, tokens, width]
# Fields that do not bear on a state: those of storage, speed, training and generation, and those that the weights or
# the state's own tensors already show. A field that is not known here counts.
IDLE_FIELDS = re.compile(
    r"_\w+|auto_map|use_cache|use_mamba_kernels|use_mem_eff_path|(mamba_)?chunk_size|num_logits_to_keep"
    r"|\w+_token_id|output_\w+|\w*dropout|\w+_coef(ficient)?|initializer_range|layer_types|\w*layers_block_type"
    r"|decay_scales"
)


class HybridSnapshot(NamedTuple):
    """Nothing ever writes to the tensors.

    Attributes:
        tensors: `layers.{i}.conv` and `.recurrent` of a recurrent layer, and `.keys` and `.values` of an attention
            layer. A layer may have both pairs, or neither.
        length: how many tokens were read, with any padding.
    """

    tensors: dict[str, Tensor]
    length: int

    @classmethod
    def empty(cls) -> "HybridSnapshot":
        return cls({}, 0)

    @classmethod
    def of(cls, cache: DynamicCache, length: int) -> "HybridSnapshot":
        """Takes the tensors of a cache, which must not be used again."""
        tensors: dict[str, Tensor] = {}
        for index, layer in enumerate(cache.layers):
            found = {name: getattr(layer, name, None) for name in GROWING}
            found |= {name: getattr(layer, f"{name}_states", {}).get(0) for name in ("conv", "recurrent")}
            tensors |= {f"layers.{index}.{name}": tensor for name, tensor in found.items() if tensor is not None}
        return cls(tensors, length)

    @classmethod
    def stacked(cls, states: Sequence["HybridSnapshot"]) -> "HybridSnapshot":
        """One batch of all their rows. Shorter keys and values are padded on the left, which the caller must mask."""
        length = max(state.length for state in states)

        def padded(state: HybridSnapshot, name: str) -> Tensor:
            tensor = state.tensors[name]
            return F.pad(tensor, (0, 0, length - state.length, 0)) if name.endswith(GROWING) else tensor

        return cls({name: torch.cat([padded(state, name) for state in states]) for name in states[0].tensors}, length)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def grows(self) -> bool:
        return any(name.endswith(GROWING) for name in self.tensors)

    def new_cache(self, config: PreTrainedConfig) -> DynamicCache:
        """A cache with a copy of the contents."""
        cache = DynamicCache(config=config)
        for index, layer in enumerate(cache.layers):
            prefix = f"layers.{index}."
            if prefix + "keys" in self.tensors:
                cache.update(self.tensors[prefix + "keys"], self.tensors[prefix + "values"], index)
            if prefix + "conv" in self.tensors:
                cache.update_conv_state(self.tensors[prefix + "conv"], index)
                cache.update_recurrent_state(self.tensors[prefix + "recurrent"], index)
                if hasattr(layer, "cumulative_length_linear"):  # it has counted only the convolution's last inputs
                    layer.cumulative_length_linear.fill_(self.length)
        return cache

    def fitted_to(self, sample: "HybridSnapshot") -> "HybridSnapshot | None":
        """On the devices of `sample`, a model's state after any tokens, or None if that model cannot continue it."""

        def wanted_shape(name: str) -> tuple[int, ...]:
            shape = tuple(sample.tensors[name].shape)
            return (*shape[:2], self.length, *shape[3:]) if name.endswith(GROWING) else shape

        if {name: tuple(t.shape) for name, t in self.tensors.items()} != {n: wanted_shape(n) for n in sample.tensors}:
            return None
        return self._replace(tensors={name: t.to(sample.tensors[name]) for name, t in self.tensors.items()})


def state_config(config: PreTrainedConfig) -> dict[str, Any]:
    """The fields that bear on a state, as JSON gives them back. Not a hash, since transformers may add some."""
    general = PreTrainedConfig().to_dict()
    own = {name: value for name, value in config.to_dict().items() if name not in general}
    fields = {name: value for name, value in own.items() if not IDLE_FIELDS.fullmatch(name)}
    return json.loads(json.dumps(fields, default=str))


def require_same_config(saved: dict[str, Any], config: PreTrainedConfig) -> None:
    """In the fields that both have."""
    own = state_config(config)
    shared = [name for name in saved if name in own]
    changes = differences({name: saved[name] for name in shared}, {name: own[name] for name in shared})
    require(
        not changes,
        f"This state was written by another model: in its config, {'; '.join(changes)}. Restore that, or read the "
        "text again.",
    )
