"""Greedy answers from any causal language model, to fresh prompts or as the continuation of a state."""

import inspect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteria, StoppingCriteriaList

from read_twice.configuration.base import RecurrentConfig
from read_twice.documents.stock_state import STOCK_HYBRIDS, HybridSnapshot
from read_twice.modeling_gated_ssm.scaling import has_gates
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.limits import TRAINED_LENGTH, Limits
from read_twice.runtime.plan import plan_for_options
from read_twice.support.checks import require
from read_twice.text.encoding import TextGuard
from read_twice.text.prompt import left_padded

SUPPORTED = f"JRT, GatedSSM, and transformers' own {', '.join(STOCK_HYBRIDS)}"
CPU_PIECE, ACCELERATOR_PIECE = 512, 4096  # tokens that are read at a time, which bounds the activations
# Tokens that are left for `generate`. It would take a single one as a decode step, which ignores `time_step_limit`.
LAST_TOKENS = 2
# `generate`'s options that need the whole prompt or a cache of their own, and the values that turn them off.
UNFIT_OPTIONS = {
    "use_cache": True, "cache_implementation": None, "prefill_chunk_size": None, "prompt_lookup_num_tokens": None,
}  # fmt: skip

State = RecurrentCache | HybridSnapshot


def has_hybrid_state(model: PreTrainedModel) -> bool:
    """Whether it is of one of transformers' own hybrid classes. A repository's code may cache in other ways."""
    is_listed = model.config.model_type in STOCK_HYBRIDS
    return is_listed and type(model.get_decoder()).__module__.startswith("transformers.models.") and has_gates(model)


def _inputs_of(model: PreTrainedModel) -> Mapping[str, Any]:
    return inspect.signature(type(model.get_decoder()).forward).parameters


def _cache_name(model: PreTrainedModel) -> str:
    return next(name for name in ("cache", "cache_params", "past_key_values") if name in _inputs_of(model))


@torch.no_grad()
def read_on(model: PreTrainedModel, state: HybridSnapshot, ids: Sequence[int]) -> HybridSnapshot:
    """The state of one row after more tokens. `state` stays as it is."""
    if not ids:
        return state
    cache = state.new_cache(model.config)
    length = state.length + len(ids)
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
    ids = torch.tensor([row[-left:] for row in rows])
    cache = batch.new_cache(model.config)
    if (beams := options.get("num_beams", 1)) > 1:  # transformers repeats the inputs for them, but not a given cache
        cache.reorder_cache(torch.arange(len(rows)).repeat_interleave(beams))
    inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}
    return {**inputs, **UNFIT_OPTIONS, **options, _cache_name(model): cache}


GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}  # whatever the model's own defaults are


class AtNewline(StoppingCriteria):
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        ended = ["\n" in self.tokenizer.decode([token]) for token in input_ids[:, -1].tolist()]
        return torch.tensor(ended, device=input_ids.device)


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    own = model.generation_config.eos_token_id
    return [
        token for token in (tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])) if token is not None
    ]


def continuation_ids(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    rows: Sequence[Sequence[int]],
    max_new_tokens: int,
    states: Sequence[State] = (),
    **options: Any,
) -> list[list[int]]:
    """What the model writes after each row, up to an end token. `states` are as in `generate_arguments`."""
    ends = options.get("eos_token_id", end_tokens(model, tokenizer))
    ends = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
    stops = {"eos_token_id": ends, "pad_token_id": ends[0]} if ends else {}
    chosen = GREEDY | stops | options | {"return_dict_in_generate": False}
    arguments = generate_arguments(model, tokenizer, rows, states, chosen)
    written = model.generate(**arguments, max_new_tokens=max_new_tokens)[:, arguments["input_ids"].shape[1] :]
    return [list(itertools.takewhile(lambda token: token not in ends, row)) for row in written.tolist()]


def continuations(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *arguments: Any, **options: Any
) -> list[str]:
    """`continuation_ids` as texts."""
    rows = continuation_ids(model, tokenizer, *arguments, **options)
    return [tokenizer.decode(row, skip_special_tokens=True, clean_up_tokenization_spaces=False) for row in rows]


def first_lines(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *arguments: Any, **options: Any
) -> list[str]:
    stop = StoppingCriteriaList([AtNewline(tokenizer)])
    texts = continuations(model, tokenizer, *arguments, stopping_criteria=stop, **options)
    return [text.partition("\n")[0] for text in texts]


def position_limit(model: PreTrainedModel) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def longest_prompt(model: PreTrainedModel) -> int | None:
    """The most tokens that any model accepts as a prompt, or None if it has no limit."""
    return Limits(model.config).longest_prompt if isinstance(model.config, RecurrentConfig) else position_limit(model)


def reach_of(model: PreTrainedModel) -> int:
    """The most tokens that any model can be expected to recall."""
    config = model.config
    if not isinstance(config, RecurrentConfig):
        return position_limit(model) or TRAINED_LENGTH
    return Limits(config).reach or (config.encoder_length if config.has_encoder else None) or TRAINED_LENGTH


def require_room(model: PreTrainedModel, tokens: int, cure: str, may_extrapolate: bool = False) -> None:
    """Rotary positions, or none, can go on past the trained length, where that is studied. Learned ones cannot."""
    limit = position_limit(model)
    if limit is None or tokens <= limit:
        return
    require(
        may_extrapolate and (hasattr(model.config, "rope_parameters") or has_hybrid_state(model)),
        f"This needs {tokens} tokens, but the model reads at most {limit}. {cure}",
    )


def require_room_for(model: PreTrainedModel, guard: TextGuard, texts: Iterable[str], cure: str) -> None:
    """Stops tokenizing at the model's limit, so that a file far beyond it is refused at once."""
    limit = position_limit(model)
    count = 0
    if limit is None:
        return
    for piece in (piece for text in texts for piece in guard.pieces(text)):
        count += len(piece)
        require(count <= limit, f"The text has more than the {limit:,} tokens that this model reads. {cure}")
