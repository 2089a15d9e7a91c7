"""Judges a file of outputs from any source by BFCL's rules."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from read_twice.studies.tools.bfcl import CATEGORIES, Entry, read_entries
from read_twice.studies.tools.checker import score
from read_twice.studies.tools.report import RATES
from read_twice.support.checks import require
from read_twice.support.files import staged
from read_twice.support.statistics import proportion, table
from read_twice.text.records import read_records, with_plain_keys

Verdict = dict[str, Any]
TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def score_file(
    source: str, out: str, *, bfcl_folder: str | None, encoding: str, underscore_names: bool, strict: bool = False
) -> str:
    """Writes each record of `source` to `out` with its verdict, and returns a table of rates by category.

    Args:
        source: records of `id` and `output`, and optionally `pool` and `underscore_names`.
        out: the file to write. It appears only if every record could be judged.
        bfcl_folder: BFCL's files; None fetches them.
        encoding: of `source`.
        underscore_names: whether the model saw dots in names as underscores, for records that do not say.
        strict: reads calls only as BFCL's own decoder does.
    """

    @functools.cache
    def entries(category: str) -> dict[str, Entry]:
        return {entry.id: entry for entry in read_entries(category, bfcl_folder)}

    verdicts: dict[str, list[Verdict]] = {}
    with staged(out) as draft, draft.open("w", encoding="utf-8") as file:
        for place, record in read_records(source, ("id", "output"), encoding, keep_keys=True):
            fields = with_plain_keys(record)
            category, entry = _question(fields, place, entries)
            verdict = _verdict(fields, place, entry, underscore_names, strict)
            verdicts.setdefault(category, []).append(verdict)
            file.write(json.dumps(record | verdict, default=str) + "\n")
        require(verdicts, f"{source} holds no records.")
    lines = [
        (category, len(rows), *(proportion([row[key] for row in rows]).percent() for key in RATES))
        for category, rows in verdicts.items()
    ]
    return table(["", "Outputs", *(f"{title}, %" for title in RATES.values())], lines)


def _question(fields: Mapping[str, Any], place: str, entries: Callable[[str], dict[str, Entry]]) -> tuple[str, Entry]:
    """The category and the entry that a record's `id` names."""
    name = str(fields.get("id")).strip().lower()
    category = name.rpartition("_")[0]
    require(
        category in CATEGORIES and name in entries(category),
        f"{place}: the `id` {fields.get('id')!r:.60} is not a question of {', '.join(CATEGORIES)}.",
    )
    return category, entries(category)[name]


def _verdict(fields: Mapping[str, Any], place: str, entry: Entry, underscore_names: bool, strict: bool) -> Verdict:
    output = fields.get("output")
    pool = fields.get("pool")
    said = fields.get("underscore_names")
    require(isinstance(output, str), f"{place}: `output` must be the model's text, not {output!r:.40}.")
    if pool in (None, ""):
        pool = [tool["name"] for tool in entry.tools]
    elif isinstance(pool, str):  # a table's cell: a list in JSON's or Python's spelling, or names between commas
        pool = re.findall(r"""[^\s,;'"\[\]]+""", pool)
    lists_names = isinstance(pool, list) and all(isinstance(name, str) for name in pool)
    require(lists_names, f"{place}: `pool` must list the names of the tools that the model was shown.")
    saw_underscores = underscore_names if said in (None, "") else TRUTHS.get(str(said).strip().lower())
    require(saw_underscores is not None, f"{place}: `underscore_names` must be true or false, not {said!r:.40}.")
    return score(entry, str(output), pool, bool(saw_underscores), strict)
