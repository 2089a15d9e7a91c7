"""Carries out a reading plan inside `forward`: skips what the cache holds, and reads the rest in pieces."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast

from read_twice.generation.arrangement import Arrangement, arrange_afresh, arrange_continuation
from read_twice.generation.plan import ReadingPlan
from read_twice.state.cache import RecurrentCache
from read_twice.state.history import History
from read_twice.support.rows import take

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
        all_hidden = self._read_pieces(arrangement)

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

    def _read_pieces(self, arrangement: Arrangement) -> HiddenStates | None:
        """The first piece holds every row's whole prefix."""
        tokens, lengths, _, prefix_lengths, official_mask = arrangement
        total = tokens.shape[1]
        if total == 0:
            return None
        real = torch.arange(total, device=lengths.device) < lengths[:, None]
        first = self.plan.chunk_size
        if prefix_lengths is not None:
            first = max(first, min(int(prefix_lengths.max()), self.backbone.config.encoder_length or total))
        official = None if official_mask is None else official_mask[:, :first]
        output = self._call(tokens[:, :first], real[:, :first], prefix_lengths=prefix_lengths, official_mask=official)
        pieces = [output.hidden_states]
        for start in range(first, total, self.plan.chunk_size):
            piece = slice(start, start + self.plan.chunk_size)
            pieces.append(self._call(tokens[:, piece], real[:, piece]).hidden_states)
        return _join_pieces(pieces)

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
