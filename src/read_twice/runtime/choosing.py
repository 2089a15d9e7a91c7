"""Chooses the next token from transformers' logits processors, with the common ones in native code."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from read_twice.kernels.extension import load
from read_twice.kernels.layer_ops.op import runs_natively

# In the order that transformers applies them, with the argument of csrc/sampler.h that each stands for.
NATIVE_WARPERS = (
    (transformers.TemperatureLogitsWarper, "temperature"),
    (transformers.TopKLogitsWarper, "top_k"),
    (transformers.TopPLogitsWarper, "top_p"),
    (transformers.MinPLogitsWarper, "min_p"),
)
NO_WARPING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
WITHOUT_MEMORY = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
)


def _is_plain(warper: Any, kind: type) -> bool:
    has_defaults = getattr(warper, "min_tokens_to_keep", 1) == 1
    return type(warper) is kind and has_defaults and getattr(warper, "filter_value", -torch.inf) == -torch.inf


class Chooser:
    """It draws the random numbers that transformers' loop would, so a seed gives the same text.

    A processor of ours may say more of itself. `_allowed_tokens(ids, size)` gives the mask that it applies, and
    `_may_be_skipped` promises that after its first call it need not see every step.
    """

    def __init__(self, processors: Sequence[Any], samples: bool, generator: torch.Generator | None = None) -> None:
        self.processors = list(processors)
        self.samples = samples
        self.generator = generator
        self.warpers = list[Any]()
        self.warping = dict(NO_WARPING)
        for kind, name in reversed(NATIVE_WARPERS if samples else ()):
            if self.processors and _is_plain(self.processors[-1], kind):
                self.warpers.insert(0, self.processors.pop())
                self.warping[name] = getattr(self.warpers[0], name)
        self.grammar = next((each for each in self.processors if "_allowed_tokens" in vars(type(each))), None)
        self.may_skip = self.grammar is not None and all(
            type(each) in WITHOUT_MEMORY or vars(type(each)).get("_may_be_skipped") for each in self.processors
        )

    def forced(self, ids: Tensor, rows: Sequence[int], size: int) -> Tensor | None:
        """[all rows], the next tokens, if a grammar leaves each of `rows` only one. That takes no logits."""
        if self.grammar is None or not self.may_skip:
            return None
        allowed = self.grammar._allowed_tokens(ids, size)
        if any(int(allowed[row].count_nonzero()) != 1 for row in rows):
            return None
        self._noise((len(ids), size), ids.device)  # drawn all the same
        return torch.from_numpy(allowed.numpy().argmax(1)).to(ids.device)

    def choose(self, ids: Tensor, logits: Tensor) -> Tensor:
        """From [rows, length] and [rows, vocabulary] to [rows]."""
        if not runs_natively(logits):
            return self._plainly(ids, _through(self.processors, ids, logits), None)
        masks_last = self.grammar is not None and self.grammar is self.processors[-1]
        scores = _through(self.processors[: -1 if masks_last else None], ids, logits).float().contiguous()
        rows, size = scores.shape
        noise = self._noise(scores.shape, scores.device)
        allowed = self.processors[-1]._allowed_tokens(ids, size) if masks_last else None
        tokens = torch.empty(rows, dtype=torch.int64, device="cpu")
        for row in range(rows):
            load().sample(
                scores=_row_address(scores, row), allowed=_row_address(allowed, row), noise=_row_address(noise, row),
                token=_row_address(tokens, row), size=size, **self.warping,
            )  # fmt: skip
        if min(tokens.tolist()) >= 0:
            return tokens
        return self._plainly(ids, self.processors[-1](ids, scores) if masks_last else scores, noise)

    def _noise(self, shape: Sequence[int], device: torch.device) -> Tensor | None:
        if not self.samples:
            return None
        return torch.empty(shape, dtype=torch.float32, device=device).exponential_(generator=self.generator)

    def _plainly(self, ids: Tensor, scores: Tensor, noise: Tensor | None) -> Tensor:
        if not self.samples:
            return scores.argmax(-1)
        chances = _through(self.warpers, ids, scores).softmax(-1)
        if noise is None or chances.isnan().any():  # which torch then refuses
            return torch.multinomial(chances, 1, generator=self.generator)[:, 0]
        return (chances / noise).argmax(-1)


def _through(processors: Sequence[Any], ids: Tensor, scores: Tensor) -> Tensor:
    for processor in processors:
        banned = _banned_by(processor, ids.shape[1])
        if banned is None:
            scores = processor(ids, scores)
        elif known := [token for token in banned if 0 <= token < scores.shape[1]]:
            scores = scores.index_fill(1, ids.new_tensor(known).long(), -torch.inf)
    return scores


def _banned_by(processor: Any, length: int) -> list[int] | None:
    """None unless it only bans a few tokens, for which transformers would search the whole vocabulary at each step."""
    if type(processor) is transformers.SuppressTokensLogitsProcessor:
        return processor.suppress_tokens.flatten().tolist()
    if type(processor) is transformers.MinLengthLogitsProcessor:
        shortest = processor.min_length
    elif type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
        shortest = processor.prompt_length_to_skip + processor.min_new_tokens
    else:
        return None
    return processor.eos_token_id.flatten().tolist() if length < shortest else []


def _row_address(tensor: Tensor | None, row: int) -> int:
    return 0 if tensor is None else tensor.data_ptr() + row * tensor.stride(0) * tensor.element_size()
