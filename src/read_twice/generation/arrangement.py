"""Lays a new prompt out as the model will read it. Each row becomes: pads, earlier copies, prompt, generated tokens."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from read_twice.generation.plan import ReadingPlan
from read_twice.support.rows import real_first, take


class Arrangement(NamedTuple):
    """Rows to read, padded on the right.

    Attributes:
        tokens: ids [batch, longest], or embeddings [batch, longest, hidden].
        lengths: [batch], the real tokens of each row.
        places: [batch, columns], where the caller's columns went, for those whose hidden states are reported.
        prefix_lengths: [batch], for a model with an encoder.
        official_mask: [batch, longest], if there is one.
    """

    tokens: Tensor
    lengths: Tensor
    places: Tensor
    prefix_lengths: Tensor | None = None
    official_mask: Tensor | None = None


class _Parts(NamedTuple):
    """How many tokens each part of each row has, [batch]."""

    pads: Tensor
    earlier_copies: Tensor
    prompt: Tensor
    generated: Tensor
    prefix: Tensor  # counted from the row's start, so with the pads and the copies

    @property
    def total(self) -> Tensor:
        return self.pads + self.earlier_copies + self.prompt + self.generated


def arrange_continuation(tokens: Tensor, unread: Tensor) -> Arrangement:
    """Tokens that continue a cache are neither repeated nor padded. `unread` flags them, [batch, width]."""
    lengths = unread.sum(1)
    longest = int(lengths.max())
    places = (unread.cumsum(1) - 1)[:, -max(longest, 1) :]
    return Arrangement(take(tokens, real_first(unread)[:, :longest]), lengths, places)


def arrange_afresh(backbone: PreTrainedModel, tokens: Tensor, mask: Tensor, plan: ReadingPlan) -> Arrangement:
    """`tokens` are ids or embeddings, and `mask` flags the real ones, [batch, width]."""
    parts = _count_parts(backbone, mask, plan)
    columns, is_pad = _source_columns(parts, mask)
    arranged = take(tokens, columns)
    if plan.left_pad:
        pad = torch.tensor(backbone.config.prefix_pad_token_id, device=mask.device)
        arranged[is_pad] = pad.to(tokens.dtype) if tokens.dim() == 2 else backbone.embed_tokens(pad)

    places = (parts.pads + parts.earlier_copies)[:, None] + mask.cumsum(1) - 1
    if plan.generated:  # a later step reports only its newest token
        places = places[:, -1:]
    if not backbone.config.has_encoder:
        return Arrangement(arranged, parts.total, places)
    return Arrangement(arranged, parts.total, places, parts.prefix, _official_mask(plan, mask, columns, is_pad))


def _count_parts(backbone: PreTrainedModel, mask: Tensor, plan: ReadingPlan) -> _Parts:
    width = mask.shape[1] - plan.generated
    prompt, generated = mask[:, :width].sum(1), mask[:, width:].sum(1)
    if not bool(prompt.all()):
        raise ValueError(f"Row {int(prompt.argmin())} of the prompt is all padding; give it at least one token.")
    named = prompt + generated if plan.prefix_lengths is None else _for_copies(plan.prefix_lengths, mask)
    if bool(((named < 0) | (named > prompt + generated)).any()):
        raise ValueError(f"`prefix_lengths` {named.tolist()} must lie within the prompts' {prompt.tolist()} tokens.")
    earlier_copies = (plan.repeats - 1) * prompt
    prefix = earlier_copies + named
    pads = (backbone.config.encoder_length - prefix).clamp(min=0) if plan.left_pad else torch.zeros_like(prefix)
    return _Parts(pads, earlier_copies, prompt, generated, pads + prefix)


def _source_columns(parts: _Parts, mask: Tensor) -> tuple[Tensor, Tensor]:
    """For each place, the caller's column that fills it, and whether it is a pad instead. Both [batch, longest]."""
    after_pads = torch.arange(int(parts.total.max()), device=mask.device) - parts.pads[:, None]
    in_earlier_copy = after_pads < parts.earlier_copies[:, None]
    real_index = torch.where(
        in_earlier_copy, after_pads % parts.prompt[:, None], after_pads - parts.earlier_copies[:, None]
    )
    return real_first(mask).gather(1, real_index.clamp(max=mask.shape[1] - 1)), after_pads < 0


def _official_mask(plan: ReadingPlan, mask: Tensor, columns: Tensor, is_pad: Tensor) -> Tensor | None:
    """Zero at our pads, and wherever the caller's own is."""
    if plan.official_mask is None:
        return ~is_pad if plan.left_pad else None
    given = _for_copies(plan.official_mask, mask) != 0
    with_generated = torch.cat([given, mask[:, given.shape[1] :]], dim=1)
    return ~is_pad & take(with_generated, columns)


def _for_copies(values: Tensor, mask: Tensor) -> Tensor:
    """One entry for each prompt, as one for each of its beams or samples."""
    return values.to(mask.device).repeat_interleave(mask.shape[0] // values.shape[0], dim=0)
