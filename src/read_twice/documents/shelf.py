"""The list of a reader's documents, and the plans by which reading, removing and refreshing change it."""

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from read_twice.documents.memory import Change, Plan
from read_twice.support.checks import require
from read_twice.text.files import Document, Origin, files_in, read_file, some_of


class ShelfEntry(NamedTuple):
    name: str
    origin: Origin | None = None


class Shelf(NamedTuple):
    """`folders` are those that were read whole: each one's resolved path, its name as given, and the encoding.

    `removed` are the paths of files that were taken out or left out, which refreshing their folder must not bring back.
    """

    entries: Sequence[ShelfEntry] = ()
    folders: Sequence[Sequence[str]] = ()
    removed: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    def adding(self, documents: Iterable[Document]) -> Plan:
        """A file takes the place of its earlier version. A text without a name gets the next number."""
        plan = [Change(index) for index in range(len(self.entries))]
        places = {entry.origin.path if entry.origin else entry.name: index for index, entry in enumerate(self.entries)}
        number = max([len(plan), *(int(name) for name in self.names if name.isdecimal())])
        for document in documents:
            old = None if document.origin is None else places.get(document.origin.path, places.get(document.name or ""))
            if old is None:
                number += 1
                plan.append(Change(None, document._replace(name=document.name or str(number))))
            else:
                plan[old] = Change(old, document)
        return plan

    def removing(self, name: str | os.PathLike[str]) -> Plan:
        """By its name, or by any path to its file."""
        given = os.fspath(name)
        path = str(Path(name).resolve())
        unwanted = {n for n, entry in enumerate(self.entries) if entry.name == given}
        unwanted = unwanted or {n for n, entry in enumerate(self.entries) if entry.origin and entry.origin.path == path}
        require(unwanted, f"No document is named {given!r:.200}. There are: {some_of(self.names)}")
        return [Change(index) for index in range(len(self.entries)) if index not in unwanted]

    def stale(self) -> list[ShelfEntry]:
        return [entry for entry in self.entries if entry.origin is not None and entry.origin.has_changed()]

    def refreshing(self) -> Plan:
        """Changed files are read again, those that are gone are dropped, and a folder's new ones are added."""
        plan = []
        stale = set(self.stale())
        for index, entry in enumerate(self.entries):
            if entry.origin is None or entry not in stale:
                plan.append(Change(index))
            elif not entry.origin.is_gone:
                plan.append(Change(index, _read(Path(entry.origin.path), entry.name, entry.origin.encoding)))
        known = {*self.removed, *(entry.origin.path for entry in self.entries if entry.origin)}
        for folder, name, encoding in self.folders:
            for path in files_in(Path(folder)) if os.path.isdir(folder) else ():
                if str(path.resolve()) not in known:
                    known.add(str(path.resolve()))
                    plan.append(Change(None, _read(path, str(Path(name, path.relative_to(folder))), encoding)))
        require(
            plan or not self.entries,
            "All the files are gone, so nothing was changed. If they have moved, read them there.",
        )
        return [change for change in plan if change != Change(None)]

    def after(self, plan: Plan) -> "Shelf":
        entries = [
            change.kept_from(self.entries)
            if change.new is None
            else ShelfEntry(change.new.name or "", change.new.origin)
            for change in plan
        ]
        held = {entry.origin.path for entry in entries if entry.origin}
        dropped = [entry.origin.path for entry in self.entries if entry.origin and not entry.origin.is_gone]
        read = ((*new.folder[:2], new.origin.encoding) for _, new in plan if new and new.folder and new.origin)
        folders = {folder[0]: list(folder) for folder in (*self.folders, *read)}
        dropped += {path for _, new in plan if new and new.folder for path in new.folder.left_out}
        return Shelf(entries, list(folders.values()), sorted({*self.removed, *dropped} - held))

    def warn_if_stale(self, path: str | os.PathLike[str]) -> None:
        if stale := self.stale():
            described = [
                f"{entry.name} {'is gone' if entry.origin and entry.origin.is_gone else 'has changed'}"
                for entry in stale
            ]
            warnings.warn(
                f"{path} has the earlier text of {len(stale):,} of its files: {some_of(described)}. Call `refresh`, or "
                "run `read-twice ask` with --refresh.",
                stacklevel=3,
            )


def _read(path: Path, name: str, encoding: str) -> Document | None:
    """A file that cannot be read now keeps any earlier text."""
    try:
        return read_file(path, encoding)._replace(name=name)
    except (ValueError, OSError) as error:
        warnings.warn(f"Not refreshed: {error}", stacklevel=2)
        return None
