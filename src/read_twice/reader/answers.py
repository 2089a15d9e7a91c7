"""Greedy answers from any causal language model."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache, StoppingCriteria, StoppingCriteriaList

from read_twice.reader.hybrid_reading import fit_cache_to_options, has_hybrid_state
from read_twice.state.cache import RecurrentCache
from read_twice.support.checks import require

GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}  # whatever the model's own defaults are


class AtNewline(StoppingCriteria):
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        ended = ["\n" in self.tokenizer.decode([token]) for token in input_ids[:, -1].tolist()]
        return torch.tensor(ended, device=input_ids.device)


def continuations(model: Any, tokenizer: Any, inputs: Any, max_new_tokens: int, **options: Any) -> list[str]:
    """Greedy continuations of a left-padded batch, up to an end token of the model or of its tokenizer."""
    return continuations_and_output(model, tokenizer, inputs, max_new_tokens, **options)[0]


def continuations_and_output(
    model: Any, tokenizer: Any, inputs: Any, max_new_tokens: int, **options: Any
) -> tuple[list[str], dict[str, Any]]:
    """Also all else that `generate` returned, for a model that says which passages it kept."""
    own = model.generation_config.eos_token_id
    ends = [
        token for token in (tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])) if token is not None
    ]
    stops = {"eos_token_id": ends, "pad_token_id": ends[0]} if ends else {}
    selects = bool(getattr(model.config, "slots", None))  # it then names its passages, and need not return its state
    details = {"return_dict_in_generate": selects} | ({"use_cache": False} if selects else {})
    has_cache = any(isinstance(value, DynamicCache) for value in options.values())
    if has_cache and has_hybrid_state(model):
        fit_cache_to_options(model, len(inputs["input_ids"]), options)
    output = model.generate(
        **inputs.to(model.device), **GREEDY | stops | details | options, max_new_tokens=max_new_tokens
    )
    fields = {"sequences": output} if isinstance(output, Tensor) else dict(output)
    written = fields["sequences"][:, inputs["input_ids"].shape[1] :].tolist()
    kept = [list(itertools.takewhile(lambda token: token not in ends, row)) for row in written]
    return [tokenizer.decode(row, skip_special_tokens=True, clean_up_tokenization_spaces=False) for row in kept], fields


def first_lines(model: Any, tokenizer: Any, inputs: Any, max_new_tokens: int, **options: Any) -> list[str]:
    stop = StoppingCriteriaList([AtNewline(tokenizer)])
    texts = continuations(model, tokenizer, inputs, max_new_tokens, stopping_criteria=stop, **options)
    return [text.partition("\n")[0] for text in texts]


def continuing(cache: RecurrentCache, inputs: Any) -> Any:
    """Lengthens the mask over the cache's tokens, which tells `generate` that all of the input is new."""
    inputs["attention_mask"] = F.pad(inputs["attention_mask"], (cache.get_seq_length(), 0), value=1)
    return inputs


def require_room(model: Any, tokens: int, cure: str, may_extrapolate: bool = False) -> None:
    """Rotary positions, or none, can go on past the trained length, where that is studied. Learned ones cannot."""
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit is None or tokens <= limit:
        return
    require(
        may_extrapolate and (hasattr(model.config, "rope_parameters") or has_hybrid_state(model)),
        f"This needs {tokens} tokens, but the model reads at most {limit}. {cure}",
    )
