"""Keeps documents as the cache that one of transformers' hybrids has after them. Its attention layers' share grows."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from transformers import BatchEncoding, PreTrainedModel

from read_twice.reader.answers import require_room
from read_twice.reader.frame import Framer
from read_twice.reader.hybrid_file import Kept, read_kept, write_kept
from read_twice.reader.hybrid_reading import continuing_states, read_on
from read_twice.reader.loose_end import PendingTokens
from read_twice.reader.state_store import document_text, sequel_text, warn_if_outrun
from read_twice.reader.stores import Prompt, Request
from read_twice.state.hybrid_state import HybridSignature, HybridSnapshot
from read_twice.support.checks import require
from read_twice.support.tensor_files import FilePath, damaged_file


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


class HybridStore:
    """`texts` are the documents, or None if only their state is at hand."""

    def __init__(self, model: PreTrainedModel, framer: Framer) -> None:
        adds_tokens = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        require(not adds_tokens, "A learned prompt would be read again before each question; use a LoRA adapter.")
        self.model, self.framer = model, framer
        self.kept = Kept(HybridSnapshot.empty(), PendingTokens([], ""), [], HybridSignature.of(model))
        self.texts: list[str] | None = []

    @property
    def tokens(self) -> int:
        return self.kept.state.length + len(self.kept.end.ids)

    @property
    def nbytes(self) -> int:
        return self.kept.state.nbytes

    def _checked_signature(self) -> HybridSignature:
        signature = HybridSignature.of(self.model)
        if self.kept.documents:
            self.kept.signature.require_same(signature)
        return signature

    def add(self, text: str, name: str | None) -> None:
        (state, end, documents, _), signature = self.kept, self._checked_signature()
        shown = document_text(self.framer, text, is_first=not documents)
        ids = end.followed_by(shown, self.framer.guard) if documents else self.framer.start(shown)
        require_room(self.model, state.length + len(ids), "Read fewer or shorter documents.")
        settled, end = PendingTokens.cut(ids, f"{end.text}\n\n{text.strip()}" if documents else text.strip())
        self.kept = Kept(read_on(self.model, state, settled), end, [*documents, _digest(text.strip())], signature)
        if self.texts is not None:
            self.texts.append(text)
        self._warn_if_outrun()

    def _warn_if_outrun(self) -> None:
        if not self.kept.state.grows:  # attention layers keep every token
            warn_if_outrun(self.model.config, self.tokens)

    def _labels(self) -> dict[str, str]:
        vocabulary = _digest(sorted(self.framer.tokenizer.get_vocab().items()))
        return {"model_type": self.model.config.model_type, "vocabulary": vocabulary}

    def save(self, path: FilePath, overwrite: bool) -> None:
        write_kept(path, self.kept, system=self.framer.system, overwrite=overwrite, **self._labels())

    def load(self, path: FilePath, texts: Sequence[str]) -> None:
        kept, system = read_kept(path, **self._labels())
        kept.signature.require_same(HybridSignature.of(self.model))
        require(
            not texts or [_digest(text.strip()) for text in texts] == kept.documents,
            f"{path} is the state of another document than the one given. Give that one, or read this one again.",
        )
        state = kept.state.fitted_to(read_on(self.model, HybridSnapshot.empty(), [0, 0]))
        if state is None:
            raise damaged_file(path, "its tensors do not fit the model's layers")
        self.kept, self.texts = kept._replace(state=state), list(texts) or None
        self.framer = Framer(self.framer.tokenizer, system)
        self._warn_if_outrun()

    def prompt(self, request: Request) -> Prompt:
        ids = self.kept.end.followed_by(sequel_text(self.framer, self.texts, request), self.framer.guard)
        require_room(self.model, self.kept.state.length + len(ids), "Lower `repeats`, or shorten the conversation.")
        return Prompt(ids, [])

    def batch(self, rows: Sequence[list[int]]) -> tuple[BatchEncoding, dict[str, Any]]:
        self._checked_signature()
        return continuing_states(self.model, [self.kept.state] * len(rows), rows)
