"""The memories that keep a model's state after the documents, which each question continues.

A hybrid's file has the `format` read-twice-hybrid-state, and a batch of one. From our class, its tensors are a saved
state's. From transformers' own, and up to version 2, they are those of stock_state.py. Its metadata add `length`, the
tokens that were read, and `end`: up to 8 tokens that were not, and the documents' last 256 characters, which a
tokenizer may join to what follows. Version 1 has the header's fields as metadata of their own.
"""

import itertools
import json
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from read_twice.configuration.base import RecurrentConfig
from read_twice.configuration.gated_ssm import GatedSSMConfig, is_hybrid
from read_twice.documents.answers import has_hybrid_state, read_on, require_room, require_room_for
from read_twice.documents.file import HYBRID_FORMAT, UNREADABLE, VERSIONS, SavedFile, another_document, checksum_of
from read_twice.documents.memory import Change, Plan, Prompt, Request
from read_twice.documents.stock_state import HybridSnapshot, require_same_config, state_config
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.fingerprint import fingerprint
from read_twice.runtime.generate import prefill
from read_twice.runtime.limits import warn_if_outrun
from read_twice.runtime.plan import plan_reading
from read_twice.runtime.state_file import snapshot_in, state_metadata, structure_metadata
from read_twice.support.checks import require
from read_twice.support.tensor_files import damaged_file
from read_twice.text.encoding import PendingTokens
from read_twice.text.files import Document
from read_twice.text.frame import Exchange, Framer
from read_twice.text.prompt import LAYOUTS, left_padded, prompt_text

INSTALMENT = 2**18  # tokens; while they are read, each takes about 100 bytes
FEWER = "Read fewer or shorter documents, or give `slots` or --slots."


class _StateMemory:
    """`texts` are the documents, or None if only their state is at hand."""

    slots: int | None = None
    holds_model_output = True

    def __init__(self, model: PreTrainedModel, framer: Framer) -> None:
        self.model = model
        self.framer = framer
        self.texts: list[str] | None = []
        self.count = 0  # of the documents that the reader knows of

    def change(self, plan: Plan, commit: Callable[[Plan], None]) -> None:
        """A state can read on, but cannot forget. So for any other change it reads everything again."""
        if list(plan[: self.count]) == [Change(index) for index in range(self.count)]:
            texts = [new.text.strip() for _, new in plan if new is not None]
            require_room_for(self.model, self.framer.guard, texts, FEWER)
            self._read(texts)
            self.texts = None if self.texts is None else self.texts + texts
        else:
            require(
                self.texts is not None or all(new is not None for _, new in plan),
                "This state cannot change or forget a document without reading all the others again, and one of those "
                "has no readable file. Restore that file, or read the documents anew and save them again.",
            )
            texts = [change.kept_from(self.texts or []) if change.new is None else change.new.text for change in plan]
            fresh = type(self)(self.model, self.framer)
            if texts:
                fresh.change([Change(None, Document(None, text)) for text in texts], lambda _: None)
            vars(self).update(vars(fresh))
        self.count = len(plan)
        commit(plan)

    def _read(self, texts: list[str]) -> None:
        raise NotImplementedError

    def _sequel(self, request: Request) -> str:
        """The rendered text after the documents. They stand in the first message, so a conversation goes on there."""
        require(
            self.texts or request.repeats == 1,
            "To read the document again, give --context beside --state, or `documents` to `Reader.load`.",
        )
        document = "\n\n".join(self.texts) if self.texts and request.repeats > 1 else "-"
        text = prompt_text(document, request.question, request.cue, request.repeats, LAYOUTS[0])
        sequel = text[len(document) :]
        history = list(request.history)
        if history:
            history[0], sequel = Exchange(f"\n\n{history[0].question}", history[0].answer), sequel.lstrip()
        return self.framer.around(history, sequel, is_first=True)[1]


class RecurrentMemory(_StateMemory):
    """The cache of a JRT or GatedSSM. Its file is one that the cache's class opens."""

    def __init__(self, model: PreTrainedModel, framer: Framer) -> None:
        super().__init__(model, framer)
        self.cache: RecurrentCache = model.cache_class()
        self.written_by = ""  # the model's fingerprint

    @property
    def tokens(self) -> int:
        return self.cache.get_seq_length()

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes

    def _read(self, texts: list[str]) -> None:
        cache = self.cache.copy()
        for text in texts:
            self._advance(cache, self.framer.opening(text, is_first=not cache.is_initialized))
        self._keep(cache)

    def _keep(self, cache: RecurrentCache) -> None:
        self.cache, self.written_by = cache, fingerprint(self.model.get_decoder())
        warn_if_outrun(self.model.config, self.tokens)

    def _advance(self, cache: RecurrentCache, pieces: Iterable[list[int]]) -> None:
        """In instalments, so that memory stays flat."""
        plan = replace(plan_reading(self.model), all_new=True)
        waiting = array("i")
        config = self.model.config
        prefix = config.encoder_length if config.has_encoder else 0
        # A new state's first call is its whole prefix, and all that `prompt_repeats` repeats.
        is_indivisible = not cache.is_initialized and (prefix is None or plan.repeats > 1)
        for piece in itertools.chain(pieces, [None]):
            waiting.extend(piece or ())
            is_due = piece is None or (not is_indivisible and len(waiting) > max(INSTALMENT, prefix or 0))
            if is_due and waiting:
                prefill(self.model, **left_padded(self.framer.tokenizer, [waiting]), cache=cache, plan=plan)
                del waiting[:]

    def prompt(self, request: Request) -> Prompt:
        return Prompt(self.framer.guard.encode(self._sequel(request)), [], self.cache, self.tokens)

    def contents(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        snapshot = self.cache.snapshot
        assert snapshot is not None
        return snapshot.named_tensors(), state_metadata(snapshot, self.cache.model_type, self.written_by)

    def restore(self, saved: SavedFile, documents: Sequence[Document]) -> None:
        cache = self.model.cache_class.load(saved.path)
        is_the_same_file = checksum_of(saved.path) == saved.fields.get("checksum")
        require(is_the_same_file, f"{saved.path} was replaced while it was being opened. Open it again.")
        texts = [document.text.strip() for document in documents]
        require(cache.batch_size == 1, f"{saved.path} holds {cache.batch_size} rows; save one with --save-state.")
        self.model.get_decoder().accept(cache)
        if texts and saved.header.documents is None:  # only their length can be checked
            pieces = (ids for index, text in enumerate(texts) for ids in self.framer.opening(text, is_first=not index))
            hint = " If it was saved with `system`, which this file does not record, give that to `Reader.load` too."
            require(sum(map(len, pieces)) == cache.get_seq_length(), another_document(saved.path, hint))
        self.texts = texts or None
        self._keep(cache)


class HybridMemory(_StateMemory):
    """The cache of a hybrid that our class runs. Its attention layers' share grows.

    It gives the logits of a fresh prompt, since it leaves unread the last tokens, which the next text may change.

    Attributes:
        state: after all the documents' tokens but those that are `pending`.
        length: how many tokens that is.
    """

    def __init__(self, model: PreTrainedModel, framer: Framer) -> None:
        super().__init__(model, framer)
        self.state: Any = self._empty()
        self.length = 0
        self.pending = PendingTokens([], "")

    @property
    def tokens(self) -> int:
        return self.length + len(self.pending.ids)

    @property
    def nbytes(self) -> int:
        return self.state.nbytes

    def _empty(self) -> Any:
        return self.model.cache_class()

    def _read_on(self, state: Any, ids: Sequence[int]) -> Any:
        """The state after more tokens. `state` stays as it is."""
        plan = replace(plan_reading(self.model, repeats=1, strategy="none"), all_new=True)
        return prefill(self.model, torch.tensor([ids]), cache=state.copy(), plan=plan)[0]

    def _read(self, texts: list[str]) -> None:
        self._require_fit()
        state = self.state
        length = self.length
        pending = self.pending
        guard = self.framer.guard
        for text in texts:
            if length:
                ids = pending.followed_by("\n\n" + guard.hide(text), guard)
                so_far = f"{pending.text}\n\n{text}"
            else:
                ids = self.framer.start(self.framer.head + guard.hide(text))
                so_far = text
            require_room(self.model, length + len(ids), FEWER)
            settled, pending = PendingTokens.cut(ids, so_far)
            state = self._read_on(state, settled)
            length += len(settled)
        self._keep(state, length, pending)

    def _require_fit(self) -> None:
        adds_tokens = getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)
        require(not adds_tokens, "A learned prompt would be read again before each question; use a LoRA adapter.")

    def _keep(self, state: Any, length: int, pending: PendingTokens) -> None:
        self.state = state
        self.length = length
        self.pending = pending

    def prompt(self, request: Request) -> Prompt:
        self._require_fit()
        ids = self.pending.followed_by(self._sequel(request), self.framer.guard)
        require_room(self.model, self.length + len(ids), "Lower `repeats`, or shorten the conversation.")
        return Prompt(ids, [], self.state, self.tokens)

    def _stored(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        return self.state.snapshot.named_tensors(), structure_metadata(self.state.snapshot)

    def contents(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, metadata = self._stored()
        fields = {"version": VERSIONS[HYBRID_FORMAT], "length": self.length, "end": self.pending._asdict()}
        return tensors, metadata | {"format": HYBRID_FORMAT} | {
            name: json.dumps(value) for name, value in fields.items()
        }

    def _restored(self, saved: SavedFile, length: int) -> Any:
        cache = self._empty()
        cache.commit(snapshot_in(saved.path, saved.fields, saved.tensors))
        if cache.get_seq_length() != length:
            raise damaged_file(saved.path, "its tensors do not fit its length")
        self.model.get_decoder().accept(cache, batch=1)
        return cache

    def restore(self, saved: SavedFile, documents: Sequence[Document]) -> None:
        try:
            length = int(json.loads(saved.fields["length"]))
            pending = PendingTokens(**json.loads(saved.fields["end"]))
        except UNREADABLE:
            raise damaged_file(saved.path, "its metadata cannot be read") from None
        state = self._restored(saved, length)
        self.texts = [document.text.strip() for document in documents] or None
        self._keep(state, length, pending)


class StockHybridMemory(HybridMemory):
    """The same for one of transformers' own classes, whose fingerprint does not cover the config.

    Attributes:
        config: the fields of the model's config that bore on the state.
    """

    def __init__(self, model: PreTrainedModel, framer: Framer) -> None:
        super().__init__(model, framer)
        self.config = dict[str, Any]()

    def _empty(self) -> HybridSnapshot:
        return HybridSnapshot.empty()

    def _read_on(self, state: HybridSnapshot, ids: Sequence[int]) -> HybridSnapshot:
        return read_on(self.model, state, ids)

    def _require_fit(self) -> None:
        super()._require_fit()
        require_same_config(self.config, self.model.config)

    def _keep(self, state: HybridSnapshot, length: int, pending: PendingTokens) -> None:
        super()._keep(state, length, pending)
        self.config = state_config(self.model.config)
        if not state.grows:  # attention layers keep every token
            warn_if_outrun(self.model.config, self.tokens)

    def _stored(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        return self.state.tensors, {"config": json.dumps(self.config)}

    def _restored(self, saved: SavedFile, length: int) -> HybridSnapshot:
        try:
            config = dict(json.loads(saved.fields["config"]))
        except UNREADABLE:
            raise damaged_file(saved.path, "its metadata cannot be read") from None
        require_same_config(config, self.model.config)
        fitted = HybridSnapshot(saved.tensors, length).fitted_to(self._read_on(self._empty(), [0, 0]))
        if fitted is None:
            raise damaged_file(saved.path, "its tensors do not fit the model's layers")
        return fitted


def state_memory(
    model: PreTrainedModel, framer: Framer, file_format: str | None = None
) -> RecurrentMemory | HybridMemory | None:
    """The memory that keeps this model's state, and that reads a file of this format if one is given. Or None."""
    if has_hybrid_state(model):
        return StockHybridMemory(model, framer) if file_format in (None, HYBRID_FORMAT) else None
    if not isinstance(model.config, RecurrentConfig):
        return None
    if file_format == HYBRID_FORMAT:
        return HybridMemory(model, framer) if isinstance(model.config, GatedSSMConfig) else None
    reads_as_a_prompt = file_format is None and is_hybrid(model.config) and plan_reading(model).repeats == 1
    return (HybridMemory if reads_as_a_prompt else RecurrentMemory)(model, framer)
