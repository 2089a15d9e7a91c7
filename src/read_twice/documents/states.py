"""The memories that keep a model's state after the documents, which each question continues."""

import itertools
import json
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from read_twice.documents.answers import read_on, require_room, require_room_for
from read_twice.documents.file import HYBRID_FORMAT, UNREADABLE, VERSIONS, SavedFile, another_document
from read_twice.documents.memory import Change, Plan, Prompt, Request
from read_twice.modeling_gated_ssm.hybrids.state import HybridSnapshot, require_same_config, state_config
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.fingerprint import fingerprint
from read_twice.runtime.generate import prefill
from read_twice.runtime.limits import warn_if_outrun
from read_twice.runtime.plan import plan_reading
from read_twice.runtime.state_file import STATE_FORMAT, state_metadata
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
                "This state cannot forget a document without reading the others again. Give them to `Reader.load`, or "
                "as --context beside --state.",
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
    """The cache of a JRT or GatedSSM, which has one size and forgets. Its file is one that the cache's class opens."""

    file_format = STATE_FORMAT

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
    """The cache of one of transformers' hybrids, whose attention layers' share grows.

    Attributes:
        state: after all the documents' tokens but those that are `pending`.
        config: the fields of the model's config that bore on it.
    """

    file_format = HYBRID_FORMAT

    def __init__(self, model: PreTrainedModel, framer: Framer) -> None:
        super().__init__(model, framer)
        self.state = HybridSnapshot.empty()
        self.pending = PendingTokens([], "")
        self.config = dict[str, Any]()

    @property
    def tokens(self) -> int:
        return self.state.length + len(self.pending.ids)

    @property
    def nbytes(self) -> int:
        return self.state.nbytes

    def _read(self, texts: list[str]) -> None:
        self._require_fit()
        state = self.state
        pending = self.pending
        guard = self.framer.guard
        for text in texts:
            if state.length:
                ids = pending.followed_by("\n\n" + guard.hide(text), guard)
                so_far = f"{pending.text}\n\n{text}"
            else:
                ids = self.framer.start(self.framer.head + guard.hide(text))
                so_far = text
            require_room(self.model, state.length + len(ids), FEWER)
            settled, pending = PendingTokens.cut(ids, so_far)
            state = read_on(self.model, state, settled)
        self._keep(state, pending)

    def _require_fit(self) -> None:
        adds_tokens = getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)
        require(not adds_tokens, "A learned prompt would be read again before each question; use a LoRA adapter.")
        require_same_config(self.config, self.model.config)

    def _keep(self, state: HybridSnapshot, pending: PendingTokens) -> None:
        self.state, self.pending, self.config = state, pending, state_config(self.model.config)
        if not state.grows:  # attention layers keep every token
            warn_if_outrun(self.model.config, self.tokens)

    def prompt(self, request: Request) -> Prompt:
        self._require_fit()
        ids = self.pending.followed_by(self._sequel(request), self.framer.guard)
        require_room(self.model, self.state.length + len(ids), "Lower `repeats`, or shorten the conversation.")
        return Prompt(ids, [], self.state, self.tokens)

    def contents(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        fields = {"config": self.config, "length": self.state.length, "end": self.pending._asdict()}
        metadata = {"format": HYBRID_FORMAT, "version": str(VERSIONS[HYBRID_FORMAT])}
        return self.state.tensors, metadata | {name: json.dumps(value) for name, value in fields.items()}

    def restore(self, saved: SavedFile, documents: Sequence[Document]) -> None:
        try:
            fields = {name: json.loads(saved.fields[name]) for name in ("config", "length", "end")}
            state = HybridSnapshot(saved.tensors, int(fields["length"]))
            pending = PendingTokens(**fields["end"])
            config = dict(fields["config"])
        except UNREADABLE:
            raise damaged_file(saved.path, "its metadata cannot be read") from None
        require_same_config(config, self.model.config)
        fitted = state.fitted_to(read_on(self.model, HybridSnapshot.empty(), [0, 0]))
        if fitted is None:
            raise damaged_file(saved.path, "its tensors do not fit the model's layers")
        self.texts = [document.text.strip() for document in documents] or None
        self._keep(fitted, pending)
