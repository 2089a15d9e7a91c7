"""The header of a `Reader`'s file, which says what the file may be used with; docs/checkpoints.md describes it."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.conversion.migrate import upgrade_hybrid_state, upgrade_reader_header
from read_twice.documents.shelf import Shelf, ShelfEntry
from read_twice.runtime.fingerprint import fingerprint
from read_twice.runtime.signature import ANOTHER_MODEL
from read_twice.runtime.state_file import STATE_FORMAT, STATE_VERSION
from read_twice.support.checks import require
from read_twice.support.tensor_files import FilePath, damaged_file, read_metadata, read_tensors, require_version
from read_twice.text.files import Document, Origin

INDEX_FORMAT = "read-twice-skim"
HYBRID_FORMAT = "read-twice-hybrid-state"
VERSIONS = {INDEX_FORMAT: 5, HYBRID_FORMAT: 3, STATE_FORMAT: STATE_VERSION}  # the newest of each
HEADER = "reader"
HEADER_VERSION = 2
UNREADABLE = (KeyError, TypeError, ValueError, IndexError, RecursionError)  # what malformed metadata raises


def json_digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    return json_digest(sorted(tokenizer.get_vocab().items()))


def document_digests(documents: Sequence[Document]) -> list[str]:
    return [json_digest(document.text.strip()) for document in documents]


def another_document(path: FilePath, further_cure: str = "") -> str:
    cure = "Give that one, or read this one again."
    return f"{path} is the state of another document than the one given. {cure}{further_cure}"


class Header(NamedTuple):
    """A field is None where a file of an earlier release does not say.

    Attributes:
        model_type: of the model that wrote the file.
        fingerprint: of that model's weights and adapters; None also if the file holds nothing that they computed.
        tokenizer: a digest of the vocabulary.
        system: the system message that the caller gave; None also if there was none.
        variables: those of the chat template that the caller gave.
        documents: a digest of each.
        shelf: their names and files.
    """

    model_type: str | None = None
    fingerprint: str | None = None
    tokenizer: str | None = None
    system: str | None = None
    variables: dict[str, Any] | None = None
    documents: list[str] | None = None
    shelf: Shelf | None = None

    def as_metadata(self) -> dict[str, str]:
        return {HEADER: json.dumps({"version": HEADER_VERSION} | self._asdict())}

    def require_fit(
        self, path: FilePath, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, documents: Sequence[Document]
    ) -> None:
        """Without `documents`, any will do."""
        if self.fingerprint is not None:
            require(
                self.model_type == model.config.model_type,
                f"{path} was written by another model, a {self.model_type}. Load that one, or read the text again.",
            )
            require(self.fingerprint == fingerprint(model.get_decoder()), ANOTHER_MODEL)
        require(
            self.tokenizer in (None, tokenizer_digest(tokenizer)),
            f"{path} was written with another tokenizer. Load that one, or read the text again.",
        )
        require(not documents or self.documents in (None, document_digests(documents)), another_document(path))


class SavedFile(NamedTuple):
    """A file whose checksum is right. `fields` is its metadata."""

    path: FilePath
    format: str
    version: int
    header: Header
    fields: dict[str, str]
    tensors: dict[str, Any]


def read_saved(path: FilePath, model: PreTrainedModel) -> SavedFile:
    """A file of an earlier release is upgraded for this model."""
    fields = read_metadata(path)
    kind = fields.get("format", "")
    require(kind in VERSIONS, f"{path} is not a saved state. Write one with `Reader.save` or `ask --save-state`.")
    require_version(path, fields, range(1, VERSIONS[kind] + 1))
    is_before_checksums = (kind, fields["version"]) == (STATE_FORMAT, "1")
    tensors = read_tensors(path, fields, needs_checksum=not is_before_checksums)
    try:
        fields = upgrade_reader_header(fields)
    except UNREADABLE:
        raise damaged_file(path, "its header cannot be read") from None
    _header_in(path, fields)  # a damaged one is refused before anything depends on it
    fields, tensors = upgrade_hybrid_state(path, fields, tensors, model)
    header = _header_in(path, fields)
    return SavedFile(path, kind, int(fields["version"]), header, fields, tensors)


def _header_in(path: FilePath, fields: dict[str, str]) -> Header:
    try:
        given = dict(json.loads(fields[HEADER]))
        version = str(given.pop("version", HEADER_VERSION))
        header = Header(**given) if version in ("1", str(HEADER_VERSION)) else Header()
        if header.shelf is not None:
            entries, folders, removed = header.shelf
            entries = [ShelfEntry(name, origin and Origin(*origin)) for name, origin in entries]
            header = header._replace(shelf=Shelf(entries, folders, removed))
    except UNREADABLE:
        raise damaged_file(path, "its header cannot be read") from None
    require_version(path, {"version": version}, range(1, HEADER_VERSION + 1))
    return header
