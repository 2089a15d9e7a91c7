"""Carries out a reading plan inside `forward`: skips what the cache holds, then repeats, pads and reads the rest."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast

from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.hooks import is_watched
from read_twice.runtime.layout import real_first, take
from read_twice.runtime.plan import ReadingPlan
from read_twice.runtime.snapshot import History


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
    prompt = mask[:, :width].sum(1)
    generated = mask[:, width:].sum(1)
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


HiddenStates = tuple[Tensor, ...]  # each layer's input and the last output, [batch, tokens, hidden]


def _after_history(history: History, ids: Tensor | None, mask: Tensor, plan: ReadingPlan) -> Tensor | None:
    """The mask of the tokens after the history, or None if the input does not begin with it."""
    try:
        return None if plan.all_new else history.unread(ids, mask)
    except ValueError:
        if plan.is_draft:
            return None
        raise


def read_by_plan(
    backbone: PreTrainedModel,
    tokens: Tensor,
    mask: Tensor | None,
    prefix_mask: Tensor | None,
    cache: RecurrentCache | None,
    plan: ReadingPlan,
    keeps_hidden: bool,
) -> BaseModelOutputWithPast:
    """The backbone's output for whole prompts: into a cache for `generate`, or with their completions for TRL."""
    mask = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask
    if prefix_mask is not None:
        return BaseModelOutputWithPast(_read_completions(backbone, tokens, mask, prefix_mask, plan))
    cache = backbone.cache_class() if cache is None else cache
    hidden, all_hidden = Prefiller(backbone, cache, plan, keeps_hidden).read(tokens, mask)
    return BaseModelOutputWithPast(hidden, hidden_states=all_hidden, cache=cache)


@dataclass(frozen=True)
class Prefiller:
    """Reads prompts into a cache, in pieces. `keeps_hidden` is `output_hidden_states`."""

    backbone: PreTrainedModel
    cache: RecurrentCache
    plan: ReadingPlan
    keeps_hidden: bool

    def read(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, HiddenStates | None]:
        """Reads ids or embeddings, of which the plan's last `drafts` may be rolled back.

        Returns the outputs at the last prompt token and at each draft, [batch, 1 + drafts, hidden], and every layer's
        if they are kept.
        """
        width = tokens.shape[1] - self.plan.drafts
        with self.cache.unrecorded():
            all_hidden = self._read_prompt(tokens[:, :width], mask[:, :width])
        assert self.cache.snapshot is not None
        hidden = self.cache.snapshot.last_hidden[:, None].to(self.backbone.dtype)
        if self.plan.drafts:
            output = self._call(tokens[:, width:])
            hidden = torch.cat([hidden.to(output.last_hidden_state), output.last_hidden_state], dim=1)
            all_hidden = _join_pieces([all_hidden, output.hidden_states])
        return hidden, all_hidden

    def _read_prompt(self, tokens: Tensor, mask: Tensor) -> HiddenStates | None:
        ids = tokens if tokens.dim() == 2 else None
        if self.plan.generated:
            self.cache.commit(None)
        self._spread_cache(rows=mask.shape[0])
        history, unread = self._skip_history(ids, mask)
        arrangement = self._arrange(tokens, unread)
        self.backbone.limits.require_readable(int(arrangement.lengths.max()) - self.plan.generated)
        all_hidden = self._read_pieces(arrangement, unread)

        # The backbone recorded what it was sent, but the cache must know what the caller sent.
        assert self.cache.snapshot is not None
        self.cache.commit(self.cache.snapshot._replace(history=history.extended(ids, unread, tokens.shape[1])))
        return all_hidden and tuple(take(layer, arrangement.places.clamp(min=0)) for layer in all_hidden)

    def _arrange(self, tokens: Tensor, mask: Tensor) -> Arrangement:
        if self.cache.is_initialized:
            return arrange_continuation(tokens, mask)
        return arrange_afresh(self.backbone, tokens, mask, self.plan)

    def _spread_cache(self, rows: int) -> None:
        """One state serves a whole batch, and each prompt's state its beams or samples."""
        held = self.cache.batch_size
        if held != rows and held in (1, rows // self.plan.copies):
            self.cache.batch_repeat_interleave(rows // held)
        self.backbone.accept(self.cache, rows)

    def _skip_history(self, ids: Tensor | None, mask: Tensor) -> tuple[History, Tensor]:
        """The history that this input extends, and the mask of the tokens that are still to be read."""
        if self.cache.snapshot is None:
            return History.empty(mask.shape[0], mask.device), mask
        history = self.cache.snapshot.history.to(mask.device)
        unread = _after_history(history, ids, mask, self.plan)
        if unread is not None:  # the input holds the history again, so its columns replace the earlier ones
            return history._replace(columns=torch.zeros_like(history.columns)), unread
        if self.plan.is_draft:  # an assistant always gets its whole text, so that was tokenized anew
            self.cache.commit(None)
            return History.empty(mask.shape[0], mask.device), mask
        return history, mask

    def _read_pieces(self, arrangement: Arrangement, unread: Tensor) -> HiddenStates | None:
        """The first piece holds every row's whole prefix. The hidden states are in the arrangement's order."""
        tokens, lengths, _, prefix_lengths, official_mask = arrangement
        if tokens.shape[1] == 0:
            return None
        real = torch.arange(tokens.shape[1], device=lengths.device) < lengths[:, None]
        is_moved = is_watched(self.backbone)
        if is_moved:
            real = self._in_callers_columns(lengths, unread)
            places = (real.cumsum(1) - 1).clamp(min=0)
            tokens = take(tokens, places)
            official_mask = None if official_mask is None else take(official_mask, places)

        total = tokens.shape[1]
        first = self.plan.chunk_size
        if prefix_lengths is not None:
            prefixes = prefix_lengths.clamp(max=self.backbone.config.encoder_length or total)
            first = max(first, int((real.cumsum(1) < prefixes[:, None]).sum(1).max()) + 1)
        official = None if official_mask is None else official_mask[:, :first]
        output = self._call(tokens[:, :first], real[:, :first], prefix_lengths=prefix_lengths, official_mask=official)
        pieces = [output.hidden_states]
        for start in range(first, total, self.plan.chunk_size):
            piece = slice(start, start + self.plan.chunk_size)
            pieces.append(self._call(tokens[:, piece], real[:, piece]).hidden_states)
        hidden = _join_pieces(pieces)
        return tuple(take(layer, real_first(real)) for layer in hidden) if hidden and is_moved else hidden

    def _in_callers_columns(self, lengths: Tensor, unread: Tensor) -> Tensor:
        """For hooks, a mask that ends in the caller's columns. The tokens that were added come before those."""
        if self.cache.is_initialized:
            unread = unread[:, int(unread.any(0).int().argmax()) :]
        added = lengths - unread.sum(1)
        is_added = torch.arange(int(added.max()), device=added.device).flip(0) < added[:, None]
        return torch.cat([is_added, unread], dim=1)

    def _call(self, tokens: Tensor, mask: Tensor | None = None, **prefix: Tensor | None) -> Any:
        given = {"input_ids" if tokens.dim() == 2 else "inputs_embeds": tokens, "attention_mask": mask}
        options = {"output_hidden_states": self.keeps_hidden, "return_dict": True}
        # The module's hooks have run for the whole prompt.
        return self.backbone.forward(**given, cache=self.cache, **prefix, **options)


def _join_pieces(pieces: list[HiddenStates | None]) -> HiddenStates | None:
    kept = [piece for piece in pieces if piece is not None]
    return tuple(torch.cat(layer, dim=1) for layer in zip(*kept, strict=True)) or None


def _read_completions(
    backbone: PreTrainedModel, tokens: Tensor, real: Tensor, is_prompt: Tensor, plan: ReadingPlan
) -> Tensor:
    """Reads prompts with their completions as `generate` would have read them: repeated and padded.

    Returns the last hidden state, [batch, width, hidden], with gradients. A prompt's columns have its last token's.
    `tokens` are ids or embeddings. `real` and `is_prompt` are flags, [batch, width].
    """
    prompt_mask = real & is_prompt
    completion_mask = real & ~is_prompt
    joined = torch.cat([tokens, tokens], dim=1)
    mask = torch.cat([prompt_mask, completion_mask], dim=1)
    plan = replace(plan, generated=tokens.shape[1], prefix_lengths=prompt_mask.sum(1))
    arranged, lengths, _, prefix_lengths, official_mask = arrange_afresh(backbone, joined, mask, plan)
    output = backbone(
        **{"input_ids" if tokens.dim() == 2 else "inputs_embeds": arranged},
        attention_mask=torch.arange(arranged.shape[1], device=lengths.device) < lengths[:, None],
        prefix_lengths=prefix_lengths,
        official_mask=official_mask,
        use_cache=False,
        return_dict=True,
    )
    prompt_ends = lengths - completion_mask.sum(1)
    return take(output.last_hidden_state, prompt_ends[:, None] + completion_mask.cumsum(1) - 1)
