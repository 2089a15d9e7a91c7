"""Finds out which of a reader's files have changed, cheaply enough to ask before every answer."""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from read_twice.documents.memory import Change, Plan
from read_twice.documents.shelf import Shelf, ShelfEntry
from read_twice.text.files import Document, Origin, Unwanted, digest_of, printable, read_file, read_from_folder
from read_twice.text.folders import list_folder

MISSING, UNREADABLE = "missing", "unreadable"
SETTLED = 2 * 10**9  # nanoseconds, within which a second write may leave a file's times as they were
LARGEST = 2**28  # bytes of a file that can be a document

Stamp = tuple[int, ...]


def stamp_of(path: str | os.PathLike[str]) -> Stamp | None:
    """It changes when the file does. None where there is no file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Survey(NamedTuple):
    """`plan` follows the files. `stale` says why a document, by its name, must keep its earlier text."""

    plan: Plan
    stale: dict[str, str]


class Watcher:
    """A file is opened again only when its size or times have changed."""

    def __init__(self) -> None:
        self._digests: dict[str, tuple[Stamp, str]] = {}
        self._failures: dict[str, Stamp] = {}

    def survey(self, shelf: Shelf) -> Survey:
        """Changed files are read again, and a folder's new ones are added. One that was renamed keeps its place."""
        plan = [Change(index) for index in range(len(shelf.entries))]
        stale = {}
        gone = {}  # by their digests
        for index, (name, origin) in enumerate(shelf.entries):
            if origin is None or self._digest(origin.path) == origin.digest:
                continue
            if not os.path.isfile(origin.path):
                stale[name] = MISSING
                gone[origin.digest] = index
            elif (document := self._read(name, origin)) is not None:
                plan[index] = Change(index, document)
            else:
                stale[name] = UNREADABLE
        for document in self._new_files(shelf):
            if document.origin is not None and (old := gone.pop(document.origin.digest, None)) is not None:
                stale.pop(shelf.entries[old].name, None)
                plan[old] = Change(old, document)
            else:
                plan.append(Change(None, document))
        return Survey(plan, stale)

    def read_again(self, entry: ShelfEntry) -> Document | None:
        return entry.origin and self._read(entry.name, entry.origin)

    def _new_files(self, shelf: Shelf) -> Iterator[Document]:
        held = {entry.origin.path for entry in shelf.entries if entry.origin}
        known: set[str] = set()  # resolved, which takes longer
        for name, folder in shelf.folders:
            for path in _files_in(folder.path):
                if str(path) in held or (known and os.path.realpath(path) in known):
                    continue
                known = known or {os.path.realpath(own) for own in (*held, *shelf.removed)}
                if os.path.realpath(path) not in known:
                    known.add(os.path.realpath(path))
                    label = printable(str(Path(name, path.relative_to(folder.path))))
                    yield from filter(None, [self._read(label, folder._replace(path=str(path), is_named=False))])

    def _digest(self, path: str) -> str | None:
        stamp = stamp_of(path)
        if path in self._digests and self._digests[path][0] == stamp:
            return self._digests[path][1]
        if stamp is not None and stamp[1] <= LARGEST and os.path.isfile(path):
            with suppress(OSError):
                digest = digest_of(Path(path).read_bytes())
                if _is_settled(stamp):
                    self._digests[path] = stamp, digest
                return digest
        return None

    def _read(self, name: str, origin: Origin) -> Document | None:
        stamp = stamp_of(origin.path)
        if stamp is None or self._failures.get(origin.path) == stamp:
            return None
        try:
            document = (read_file if origin.is_named else read_from_folder)(Path(origin.path), origin.encoding)
        except (ValueError, OSError) as error:
            if not isinstance(error, Unwanted):
                warnings.warn(f"Not read: {error}", stacklevel=2)
            if _is_settled(stamp):
                self._failures[origin.path] = stamp
            return None
        digest = document.origin.digest if document.origin else ""
        return document._replace(name=name, origin=origin._replace(digest=digest))


def _is_settled(stamp: Stamp) -> bool:
    return time.time_ns() - max(stamp[2:]) > SETTLED


def _files_in(folder: str) -> list[Path]:
    """None for one that is gone or locked, whose documents are then marked."""
    try:
        return list_folder(Path(folder), ())[0]
    except OSError:
        return []
