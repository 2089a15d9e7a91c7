"""The header of a `Reader`'s file, which says what the file may be used with. It is JSON, in the metadata `reader`.

Its `shelf` has each document's name; its file's path, digest and encoding; whether the path was given as relative, and
whether the file was named; the folders that were read; and the files that were removed. Relative paths move with
`home`. Version 2's paths are found again from the names, and version 1 has none.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import BaseFileLock, FileLock
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.conversion.migrate import upgrade_hybrid_state, upgrade_reader_header, upgrade_shelf
from read_twice.documents.shelf import Shelf, ShelfEntry
from read_twice.documents.watcher import stamp_of
from read_twice.runtime.fingerprint import fingerprint
from read_twice.runtime.signature import ANOTHER_MODEL
from read_twice.runtime.state_file import STATE_FORMAT, STATE_VERSION
from read_twice.support.checks import require
from read_twice.support.files import require_free, require_writable, staged
from read_twice.support.tensor_files import (
    FilePath,
    damaged_file,
    read_metadata,
    read_tensors,
    require_version,
    write_tensors,
)
from read_twice.text.files import Document, Origin

INDEX_FORMAT = "read-twice-skim"
HYBRID_FORMAT = "read-twice-hybrid-state"
VERSIONS = {INDEX_FORMAT: 5, HYBRID_FORMAT: 3, STATE_FORMAT: STATE_VERSION}  # the newest of each
HEADER = "reader"
HEADER_VERSION = 3
ATTEMPTS = 50  # to read a file that a writer replaces meanwhile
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
        home: the folder that the file was saved in.
    """

    model_type: str | None = None
    fingerprint: str | None = None
    tokenizer: str | None = None
    system: str | None = None
    variables: dict[str, Any] | None = None
    documents: list[str] | None = None
    shelf: Shelf | None = None
    home: str | None = None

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


def home_of(path: FilePath) -> str:
    return str(Path(path).resolve().parent)


def writers_lock(path: FilePath) -> BaseFileLock:
    """Whoever changes the file holds this from reading to writing. A thread may take it again. Readers need none."""
    require_writable(path)
    target = Path(path).resolve()
    return FileLock(target.with_name(f".{target.name}.lock"), is_singleton=True)


def checksum_of(path: FilePath) -> str | None:
    try:
        return read_metadata(path).get("checksum")
    except (ValueError, OSError):
        return None


def write_saved(path: FilePath, tensors: dict[str, Any], metadata: dict[str, str], overwrite: bool) -> None:
    """A file that is replaced keeps its permissions, and its group where that is allowed."""
    if not overwrite:
        require_free(path, "pass `overwrite=True`")
    with staged(path) as draft:
        write_tensors(draft, tensors, metadata, overwrite=True)
        if os.path.isfile(path):
            with suppress(OSError, AttributeError):  # Windows has no groups
                os.chown(draft, -1, os.stat(path).st_gid)
            shutil.copymode(path, draft)


def _one_version(path: FilePath) -> tuple[dict[str, str], dict[str, Any]]:
    """The library opens a file several times, so a writer may replace it in between."""
    for _ in range(ATTEMPTS):
        stamp = stamp_of(path)
        try:
            return _contents(path)
        except Exception:
            if stamp_of(path) == stamp:
                raise
    raise ValueError(f"{path} is being written again and again. Try once that has ended.")


def _contents(path: FilePath) -> tuple[dict[str, str], dict[str, Any]]:
    fields = read_metadata(path)
    kind = fields.get("format", "")
    require(kind in VERSIONS, f"{path} is not a saved state. Write one with `Reader.save` or `ask --save-state`.")
    require_version(path, fields, range(1, VERSIONS[kind] + 1))
    is_before_checksums = (kind, fields["version"]) == (STATE_FORMAT, "1")
    return fields, read_tensors(path, fields, needs_checksum=not is_before_checksums)


def read_saved(path: FilePath, model: PreTrainedModel) -> SavedFile:
    """A file of an earlier release is upgraded for this model."""
    fields, tensors = _one_version(path)
    try:
        fields = upgrade_shelf(path, upgrade_reader_header(fields))
    except UNREADABLE:
        raise damaged_file(path, "its header cannot be read") from None
    _header_in(path, fields)  # a damaged one is refused before anything depends on it
    fields, tensors = upgrade_hybrid_state(path, fields, tensors, model)
    header = _header_in(path, fields)
    return SavedFile(path, fields["format"], int(fields["version"]), header, fields, tensors)


def _header_in(path: FilePath, fields: dict[str, str]) -> Header:
    try:
        given = dict(json.loads(fields[HEADER]))
        version = str(given.pop("version", HEADER_VERSION))
        header = Header(**given) if version == str(HEADER_VERSION) else Header()
        if header.shelf is not None:
            entries, folders, removed = header.shelf
            entries = [ShelfEntry(name, origin and Origin(*origin)) for name, origin in entries]
            shelf = Shelf(entries, [(name, Origin(*origin)) for name, origin in folders], removed)
            header = header._replace(shelf=shelf.moved(header.home or home_of(path), home_of(path)))
    except UNREADABLE:
        raise damaged_file(path, "its header cannot be read") from None
    require_version(path, {"version": version}, range(1, HEADER_VERSION + 1))
    return header
