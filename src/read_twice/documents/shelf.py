"""The list of a reader's documents, and the plans by which reading and removing change it."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from read_twice.documents.memory import Change, Plan
from read_twice.support.checks import require
from read_twice.text.files import Document, Origin, some_of


class ShelfEntry(NamedTuple):
    name: str
    origin: Origin | None = None


class Shelf(NamedTuple):
    """What a reader knows of its documents beside their text.

    Attributes:
        entries: one for each.
        folders: those that were read whole, each with its name as given.
        removed: the files that were taken out or left out, which their folder must not bring back.
    """

    entries: Sequence[ShelfEntry] = ()
    folders: Sequence[tuple[str, Origin]] = ()
    removed: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    def adding(self, documents: Iterable[Document]) -> Plan:
        """A file takes the place of its earlier version. A text without a name gets the next number."""
        plan = [Change(index) for index in range(len(self.entries))]
        places = {_real(entry.origin) or entry.name: index for index, entry in enumerate(self.entries)}
        number = max([len(plan), *(int(name) for name in self.names if name.isdecimal())])
        for document in documents:
            old = document.origin and places.get(_real(document.origin), places.get(document.name or ""))
            if old is None:
                number += 1
                plan.append(Change(None, document._replace(name=document.name or str(number))))
            else:
                plan[old] = Change(old, document)
        return plan

    def removing(self, name: str | os.PathLike[str]) -> Plan:
        """By its name, or by any path to its file or to a folder above that."""
        given = os.fspath(name)
        path = Path(name).resolve()
        unwanted = {n for n, entry in enumerate(self.entries) if entry.name == given}
        if not unwanted and given:
            files = ((n, _real(entry.origin)) for n, entry in enumerate(self.entries) if entry.origin)
            unwanted = {n for n, file in files if Path(file).is_relative_to(path)}
        require(unwanted, f"No document is named {given!r:.200}. There are: {some_of(self.names)}")
        return [Change(index) for index in range(len(self.entries)) if index not in unwanted]

    def leaving_out(self, files: Collection[str | os.PathLike[str]]) -> tuple["Shelf", Plan]:
        """A shelf whose folders never give these files, and the plan that drops any that they have given."""
        unwanted = {os.path.realpath(file) for file in files}
        origins = enumerate(entry.origin for entry in self.entries)
        kept = [Change(n) for n, own in origins if own is None or own.is_named or _real(own) not in unwanted]
        return self._replace(removed=sorted({*self.removed, *unwanted})), kept

    def after(self, plan: Plan) -> "Shelf":
        entries = [
            change.kept_from(self.entries)
            if change.new is None
            else ShelfEntry(change.new.name or "", change.new.origin)
            for change in plan
        ]
        held = {entry.origin.path for entry in entries if entry.origin}
        origins = (entry.origin for entry in self.entries if entry.origin)
        dropped = {origin.path for origin in origins if os.path.isfile(origin.path)} - held
        read = [new.folder for _, new in plan if new and new.folder]
        dropped |= {path for folder in read for path in folder.left_out}
        folders = {origin.path: (name, origin) for name, origin in (*self.folders, *(folder[:2] for folder in read))}
        return Shelf(entries, list(folders.values()), sorted({*self.removed, *dropped} - held))

    def moved(self, old_home: str, home: str) -> "Shelf":
        """For a saved reader that was in one folder, and is now in another.

        If its files have come along, as in a copy of a project, those that the user named by relative paths follow.
        """

        def beside(path: str) -> str:
            return os.path.normpath(os.path.join(home, os.path.relpath(path, old_home)))

        def is_movable(path: str) -> bool:
            return Path(path).drive == Path(old_home).drive

        origins = [origin for _, origin in (*self.entries, *self.folders) if origin and origin.is_relative]
        paths = [origin.path for origin in origins if is_movable(origin.path)]
        have_come_along = any(os.path.isfile(beside(path)) for path in paths)
        if home == old_home or not have_come_along:
            return self
        places = {path: beside(path) for path in paths}
        removed = {*self.removed, *map(beside, filter(is_movable, self.removed))}
        return self._with_paths(lambda path: places.get(path, path))._replace(removed=sorted(removed))

    def _with_paths(self, place: Callable[[str], str]) -> "Shelf":
        entries = [ShelfEntry(name, own and own._replace(path=place(own.path))) for name, own in self.entries]
        return Shelf(entries, [(name, own._replace(path=place(own.path))) for name, own in self.folders], self.removed)


def _real(origin: Origin | None) -> str:
    return "" if origin is None else os.path.realpath(origin.path)
