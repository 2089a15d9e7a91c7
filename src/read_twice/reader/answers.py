"""Greedy answers from any causal language model, and whether it has room for them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteria, StoppingCriteriaList

from read_twice.chat.encoding import TextGuard
from read_twice.configuration.base import RecurrentConfig
from read_twice.generation.limits import Limits
from read_twice.reader.continuing import State, generate_arguments, has_hybrid_state
from read_twice.support.checks import require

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
    limit, count = position_limit(model), 0
    if limit is None:
        return
    for piece in (piece for text in texts for piece in guard.pieces(text)):
        count += len(piece)
        require(count <= limit, f"The text has more than the {limit:,} tokens that this model reads. {cure}")
