"""What the studies ask of any causal language model: answers, likelihoods, state size and speed."""

import time
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteria, StoppingCriteriaList

from read_twice.configuration.base import has_encoder
from read_twice.documents.answers import GREEDY
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.fingerprint import fingerprint
from read_twice.studies.runner import digest


class _Clock(StoppingCriteria):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        input_ids[0, -1].item()  # waits for a GPU
        self.times.append(time.perf_counter())
        return torch.zeros_like(input_ids[:, 0], dtype=torch.bool)


def identity(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """What a folder of results records of its model."""
    words = digest([sorted(tokenizer.get_vocab().items()), tokenizer.chat_template])
    return {"model": fingerprint(model), "dtype": str(model.dtype), "tokenizer": words}


@torch.no_grad()
def token_losses(model: PreTrainedModel, ids: list[int], prefix: int = 0) -> list[float]:
    """The loss of each token after the first and after the prefix, which is all that an encoder reads."""
    tokens = torch.tensor([ids], device=model.device)
    first = max(1, prefix)
    options = {"prefix_lengths": [prefix]} if has_encoder(model.config) else {}
    logits = model(tokens, use_cache=False, **options).logits
    return F.cross_entropy(logits[0, first - 1 : -1].float(), tokens[0, first:], reduction="none").tolist()


def cache_bytes(cache: Any) -> int:
    if isinstance(cache, RecurrentCache):
        return cache.nbytes
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def cost(model: PreTrainedModel, ids: list[int], new_tokens: int) -> dict[str, float]:
    """Tokens a second in reading `ids` and in writing after them, and the bytes of the state at the end."""
    tokens = torch.tensor([ids], device=model.device)
    clock = _Clock()
    output = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        **GREEDY,
        min_new_tokens=new_tokens + 1,
        max_new_tokens=new_tokens + 1,
        stopping_criteria=StoppingCriteriaList([clock]),
        use_cache=True,
        return_dict_in_generate=True,
    )
    start, first, *_, last = clock.times
    speeds = {"prefill": len(ids) / (first - start), "decode": new_tokens / (last - first)}
    return speeds | {"bytes": cache_bytes(output.cache)}
