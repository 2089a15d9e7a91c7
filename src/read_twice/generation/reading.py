"""Carries out a reading plan: skips what the cache holds, arranges the rest, and reads it in pieces."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from read_twice.generation.arrangement import Arrangement, arrange_afresh, arrange_continuation
from read_twice.generation.limits import warn_if_forgotten
from read_twice.generation.plan import ReadingPlan
from read_twice.generation.selection.shorten import shorten_prompts
from read_twice.state.cache import RecurrentCache
from read_twice.state.history import History
from read_twice.support.rows import take

HiddenStates = tuple[Tensor, ...]  # each layer's input and the last output, [batch, tokens, hidden]


@dataclass(frozen=True)
class Prefiller:
    """`keeps_hidden` is `output_hidden_states`."""

    backbone: PreTrainedModel
    cache: RecurrentCache
    plan: ReadingPlan
    keeps_hidden: bool

    def read(self, tokens: Tensor, mask: Tensor, drafts: int) -> tuple[Tensor, HiddenStates | None]:
        """Reads ids or embeddings, of which the last `drafts` are guesses that may be rolled back.

        Returns the outputs at the last prompt token and at each draft, [batch, 1 + drafts, hidden], and every layer's
        if they are kept.
        """
        width = tokens.shape[1] - drafts
        with self.cache.unrecorded():
            all_hidden = self._read_prompt(tokens[:, :width], mask[:, :width])
        assert self.cache.snapshot is not None
        hidden = self.cache.snapshot.last_hidden[:, None].to(self.backbone.dtype)
        if drafts:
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
        if self._selects_again(ids, mask, unread):
            self.cache.commit(None)
            history, unread = History.empty(mask.shape[0], mask.device), mask
        before = self.cache.snapshot
        arrangement = self._arrange(tokens, unread) if ids is None else self._arrange_within_slots(ids, unread)
        all_hidden = self._read_pieces(arrangement)

        # The backbone recorded what it was sent, but the cache must know what the caller sent.
        assert self.cache.snapshot is not None
        self.cache.commit(self.cache.snapshot._replace(history=history.extended(ids, unread, tokens.shape[1])))
        if not self.plan.is_draft:
            warn_if_forgotten(self.backbone.config, before, self.cache.snapshot, int(unread.sum(1).max()))
        return all_hidden and tuple(take(layer, arrangement.places.clamp(min=0)) for layer in all_hidden)

    @property
    def _slots(self) -> int | None:
        """For one copy of the prompt, if the model selects."""
        slots = getattr(self.backbone.config, "slots", None)
        return slots and (slots if self.cache.is_initialized else slots // self.plan.repeats)

    def _selects_again(self, ids: Tensor | None, mask: Tensor, unread: Tensor) -> bool:
        """Whether a whole conversation that outgrows the slots has a new message, which may need other passages."""
        if self._slots is None or ids is None or self.plan.is_draft or not self.cache.is_initialized:
            return False
        holds_the_history = not torch.equal(unread, mask)
        is_long, has_news = mask.sum(1) > self._slots, unread.sum(1) > 1  # one new token only goes on with an answer
        return holds_the_history and bool((is_long & has_news).any())

    def _arrange(self, tokens: Tensor, mask: Tensor) -> Arrangement:
        if self.cache.is_initialized:
            return arrange_continuation(tokens, mask)
        return arrange_afresh(self.backbone, tokens, mask, self.plan)

    def _arrange_within_slots(self, ids: Tensor, mask: Tensor) -> Arrangement:
        if self._slots is None or int(mask.sum(1).max()) <= self._slots:
            return self._arrange(ids, mask)
        short = shorten_prompts(self.backbone, ids, mask, self._slots, self.plan.copies)
        if self.plan.on_selection is not None:
            self.plan.on_selection(short.passages)
        arrangement = self._arrange(short.ids, short.mask)
        return arrangement._replace(places=take(arrangement.places, short.places))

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
        unread = self._after_history(history, ids, mask)
        if unread is not None:  # the input holds the history again, so its columns replace the earlier ones
            return history._replace(columns=torch.zeros_like(history.columns)), unread
        if self.plan.is_draft:  # an assistant always gets its whole text, so that was tokenized anew
            self.cache.commit(None)
            return History.empty(mask.shape[0], mask.device), mask
        return history, mask

    def _after_history(self, history: History, ids: Tensor | None, mask: Tensor) -> Tensor | None:
        try:
            return None if self.plan.all_new else history.unread(ids, mask)
        except ValueError:
            if self.plan.is_draft:
                return None
            raise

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
        return self.backbone(**given, cache=self.cache, **prefix, **options)


def _join_pieces(pieces: list[HiddenStates | None]) -> HiddenStates | None:
    kept = [piece for piece in pieces if piece is not None]
    return tuple(torch.cat(layer, dim=1) for layer in zip(*kept, strict=True)) or None
