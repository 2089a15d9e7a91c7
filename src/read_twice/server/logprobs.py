"""The log-probabilities of a completion's tokens, as the model itself gives them, before any sampling or penalty."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.configuration.base import RecurrentConfig
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.generate import prefill
from read_twice.server.job import Job
from read_twice.support.checks import require
from read_twice.text.detokenizer import Detokenizer

PIECE = 128  # tokens whose logits are held at one time
MAX_LOGITS = 2**29  # of a model that is not ours, which reads all in one pass


def token_logprobs(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    job: Job,
    prompt: list[int],
    answer: list[int],
    pause: Callable[[], None],
) -> dict[str, list[Any]]:
    """As OpenAI gives them. With `echo` the prompt comes first, and its first token is taken as certain."""
    ids = prompt + answer
    first = 1 if job.echoes else len(prompt)
    chosen = [0.0] * job.echoes
    rivals: list[dict[str, float]] = [{}] * job.echoes
    place = first
    for logits in _logits(model, prompt, answer, first):
        scores = logits.float().log_softmax(-1).nan_to_num(neginf=-9999.0).cpu()
        for row, best in zip(scores, scores.topk(job.logprobs or 0).indices.tolist(), strict=True):
            chosen.append(float(row[ids[place]]))
            rivals.append({tokenizer.decode([token]): float(row[token]) for token in (ids[place], *reversed(best))})
            place += 1
        pause()
    texts = list(_texts(tokenizer, [] if job.echoes else prompt[-1:], ids if job.echoes else answer))
    offsets = list(itertools.accumulate(map(len, texts), initial=0))[:-1]
    return {"tokens": texts, "token_logprobs": chosen, "top_logprobs": rivals, "text_offset": offsets}


def _texts(tokenizer: PreTrainedTokenizerBase, after: list[int], ids: Sequence[int]) -> Iterator[str]:
    decoded = Detokenizer(tokenizer, after=after)
    for token in ids:
        decoded.text = ""
        decoded.add([token])
        yield decoded.text


def _logits(model: PreTrainedModel, prompt: list[int], answer: list[int], first: int) -> Iterator[Tensor]:
    """For the tokens from `first` on, some rows at a time. An encoder reads a prompt only for its answer's sake."""
    ids = prompt + answer
    if first == len(ids):
        return
    if not isinstance(model.config, RecurrentConfig):
        most = MAX_LOGITS // model.config.get_text_config().vocab_size
        require(len(ids) <= most, f"This model gives `logprobs` for {most:,} tokens. See `read-twice convert`.")
        yield from model(torch.tensor([ids[:-1]], device=model.device)).logits[0, first - 1 :].split(PIECE)
    elif first == 1 and not model.config.has_encoder:
        yield from _read_on(model, model.cache_class(), ids[:-1])
    else:
        yield from _read_on(model, model.cache_class(), prompt[first - 1 : -1])
        if answer:
            cache, logits = prefill(model, torch.tensor([prompt]))
            yield logits
            yield from _read_on(model, cache, answer[:-1])


def _read_on(model: PreTrainedModel, cache: RecurrentCache, ids: list[int]) -> Iterator[Tensor]:
    for start in range(0, len(ids), PIECE):
        yield model(torch.tensor([ids[start : start + PIECE]], device=model.device), cache=cache).logits[0]
