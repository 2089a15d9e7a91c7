"""Prepares `generate` to continue a state: one of our caches, or what one of transformers' hybrids has read."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.generation.plan import plan_for_options
from read_twice.hybrids.switch import SUPPORTED as HYBRIDS
from read_twice.hybrids.switch import is_hybrid
from read_twice.prompting.prompt import left_padded
from read_twice.state.cache import RecurrentCache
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

State = RecurrentCache | HybridSnapshot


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


def generate_arguments(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    rows: Sequence[Sequence[int]],
    states: Sequence[State],
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """`generate`'s `options`, with its inputs for these rows. The states stay as they are.

    `states` are none, or a hybrid's snapshot for each row, or a cache of ours that has one row or one for each.
    """
    if states and isinstance(states[0], HybridSnapshot):
        return _continuing_hybrids(model, states, rows, options)
    arguments = {**left_padded(tokenizer, rows).to(model.device), **options}
    if states and isinstance(states[0], RecurrentCache):
        plan = replace(plan_for_options(model, options), all_new=True)
        return arguments | {"cache": states[0].copy(), "reading_plan": plan}
    return arguments


def _continuing_hybrids(
    model: PreTrainedModel, states: Sequence[Any], rows: Sequence[Sequence[int]], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Padding between a state and its row would pass through the recurrent layers. So each row is read alone up to its
    last tokens, and only then are the states joined, with the padding before the attention layers' keys.
    """
    for name, neutral in (UNFIT_OPTIONS | {"assistant_model": None}).items():
        require(options.get(name, neutral) == neutral, f"`{name}` does not work with a hybrid's kept state; drop it.")
    left = min(LAST_TOKENS, *map(len, rows))
    advanced = [read_on(model, state, row[:-left]) for state, row in zip(states, rows, strict=True)]
    paddings = max(state.length for state in advanced) - torch.tensor([state.length for state in advanced])
    batch = HybridSnapshot.stacked(advanced)
    del advanced  # each holds a copy of the keys and values
    mask = torch.arange(batch.length + left) >= paddings[:, None]
    ids, cache = torch.tensor([row[-left:] for row in rows]), batch.new_cache(model.config)
    if (beams := options.get("num_beams", 1)) > 1:  # transformers repeats the inputs for them, but not a given cache
        cache.reorder_cache(torch.arange(len(rows)).repeat_interleave(beams))
    inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}
    return {**inputs, **UNFIT_OPTIONS, **options, _cache_name(model): cache}
