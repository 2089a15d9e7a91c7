"""Counts what a run could not use, so that nothing vanishes unreported."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MAX_LISTED = 5  # of the records that were skipped
MAX_FIELDS = 20


class Tally:
    """With `skips`, a bad record is counted. Without, it is an error that ends in `cure`."""

    def __init__(self, skips: bool = False, cure: str = "") -> None:
        self.skips = skips
        self.cure = cure
        self.skipped = 0
        self.errors: list[str] = []
        self.unread_fields: Counter[str] = Counter()
        self.remarks: Counter[str] = Counter()
        self.first_places: dict[str, str] = {}

    def refuse(self, error: ValueError) -> None:
        if not self.skips:
            raise ValueError(f"{error} {self.cure}".strip()) from None
        self.skipped += 1
        if len(self.errors) < MAX_LISTED:
            self.errors.append(str(error))

    @contextmanager
    def reading(self, place: str) -> Iterator[None]:
        """Refuses the record at `place` if the block raises a ValueError."""
        try:
            yield
        except ValueError as error:
            self.refuse(ValueError(f"{place}: {error}"))

    def count(self, place: str, remarks: Iterable[str], unread_fields: Iterable[str] = ()) -> None:
        """Each remark continues "3 record(s) have"."""
        for remark in dict.fromkeys(remarks):
            self.remarks[remark] += 1
            self.first_places.setdefault(remark, place)
        self.unread_fields.update(unread_fields)

    def warnings(self) -> list[str]:
        lines = [
            f"{count:,} record(s) have {remark}. The first is at {self.first_places[remark]}."
            for remark, count in self.remarks.most_common()
        ]
        if self.skipped:
            lines.append("\n  ".join([f"{self.skipped:,} bad record(s) were skipped, beginning with:", *self.errors]))
        return lines

    def report(self) -> None:
        if self.unread_fields:
            fields = ", ".join(f"{name} ({count:,})" for name, count in self.unread_fields.most_common(MAX_FIELDS))
            print(f"Fields that are not read, with their numbers of records: {fields}.", file=sys.stderr)
        for line in self.warnings():
            print(f"warning: {line}", file=sys.stderr)
