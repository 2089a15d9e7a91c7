"""Reads tokens into the state of one of transformers' hybrids, and prepares `generate` to continue such states."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import BatchEncoding, PreTrainedModel

from read_twice.hybrids.switch import SUPPORTED as HYBRIDS
from read_twice.hybrids.switch import is_hybrid
from read_twice.state.hybrid_state import HybridSnapshot
from read_twice.support.checks import require

SUPPORTED = f"JRT, GatedSSM, and transformers' own {HYBRIDS}"
CPU_PIECE, ACCELERATOR_PIECE = 512, 4096  # tokens that are read at a time, which bounds the activations
# Tokens that are left for `generate`. It would take a single one as a decode step, which ignores `time_step_limit`.
LAST_TOKENS = 2
# `generate`'s options that need the whole prompt or a cache of their own, and the values that turn them off.
UNFIT_OPTIONS = {
    "use_cache": True, "cache_implementation": None, "prefill_chunk_size": None, "prompt_lookup_num_tokens": None,
}  # fmt: skip


def has_hybrid_state(model: PreTrainedModel) -> bool:
    """Whether it is one of transformers' hybrids, for text alone. With images, positions are counted otherwise."""
    return is_hybrid(model) and model.config.get_text_config() is model.config


def _inputs_of(model: PreTrainedModel) -> Mapping[str, Any]:
    return inspect.signature(type(model.get_decoder()).forward).parameters


def _cache_name(model: PreTrainedModel) -> str:
    return next(name for name in ("cache", "cache_params", "past_key_values") if name in _inputs_of(model))


@torch.no_grad()
def read_on(model: PreTrainedModel, state: HybridSnapshot, ids: Sequence[int]) -> HybridSnapshot:
    """The state of one row after more tokens. `state` stays as it is."""
    if not ids:
        return state
    cache, length = state.new_cache(model.config), state.length + len(ids)
    count = math.ceil(len(ids) / (CPU_PIECE if model.device.type == "cpu" else ACCELERATOR_PIECE))
    tokens = torch.tensor([ids], device=model.device)
    positions = torch.arange(state.length, length, device=model.device)[None]  # Bamba would count from zero again
    for piece, places in zip(tokens.tensor_split(count, 1), positions.tensor_split(count, 1), strict=True):
        inputs = {"input_ids": piece, _cache_name(model): cache}
        inputs |= {"position_ids": places} if "position_ids" in _inputs_of(model) else {}
        model(**inputs, use_cache=True, logits_to_keep=1)
    return HybridSnapshot.of(cache, length)


def continuing_states(
    model: PreTrainedModel, states: Sequence[HybridSnapshot], rows: Sequence[list[int]]
) -> tuple[BatchEncoding, dict[str, Any]]:
    """`generate`'s inputs and options, to continue each state with its row.

    Padding between a state and its row would pass through the recurrent layers. So each row is read alone up to its
    last tokens, and only then are the states joined, with the padding before the attention layers' keys.
    """
    left = min(LAST_TOKENS, *map(len, rows))
    advanced = [read_on(model, state, row[:-left]) for state, row in zip(states, rows, strict=True)]
    paddings = max(state.length for state in advanced) - torch.tensor([state.length for state in advanced])
    batch = HybridSnapshot.stacked(advanced)
    del advanced  # each holds a copy of the keys and values
    mask = torch.arange(batch.length + left) >= paddings[:, None]
    inputs = BatchEncoding({"input_ids": torch.tensor([row[-left:] for row in rows]), "attention_mask": mask.long()})
    return inputs, UNFIT_OPTIONS | {_cache_name(model): batch.new_cache(model.config)}


def fit_cache_to_options(model: PreTrainedModel, rows: int, options: Mapping[str, Any]) -> None:
    """Does for a cache among `generate`'s options what transformers does not: gives each beam its row, or refuses."""
    for name, neutral in (UNFIT_OPTIONS | {"assistant_model": None}).items():
        require(options.get(name, neutral) == neutral, f"`{name}` does not work with a hybrid's kept state; drop it.")
    if (beams := options.get("num_beams", 1)) > 1:
        options[_cache_name(model)].reorder_cache(torch.arange(rows).repeat_interleave(beams))
