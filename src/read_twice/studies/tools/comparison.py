"""Compares a study's models question by question."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from read_twice.studies.runner import Row
from read_twice.studies.tools.bfcl import Entry
from read_twice.studies.tools.report import RATES, Results, write_report
from read_twice.support.statistics import paired_difference, proportion, table
from read_twice.tools.prompts import TEMPLATE

COMPARED = ("correct", "names_correct", "hallucinated")
LISTED_NAME = re.compile(r"\W*([\w.]+)\(")
MARKED_NAME = re.compile(r"""(?:<function=|["']name["']\s*:\s*["'])([\w.-]+)["'>]""")  # as chat templates write it


def _differences(rows: list[Row], others: list[Row]) -> list[str]:
    by_id = {row["id"]: row for row in others}
    pairs = ([[row[key] for row in rows], [by_id[row["id"]][key] for row in rows]] for key in COMPARED)
    return [paired_difference(*pair).percent("+") for pair in pairs]


def _origin(row: Row, needed: str, trained: Collection[str]) -> str:
    """Where the first name of an output came from, whether or not the rest of it parses."""
    match = LISTED_NAME.match(row["output"]) or MARKED_NAME.search(row["output"])
    name = match[1] if match else None
    return "right" if name == needed else "pool" if name in row["pool"] else "training" if name in trained else "none"


def write_comparison(
    folder: Path,
    free: Results,
    constrained: Results,
    entries: Sequence[Entry],
    trained: Collection[str],
    styles: Mapping[str, str] | None = None,
    served: Results | None = None,
) -> str:
    """The report of `free`, then where names came from, the gaps to its first model, and the constraint's effect."""
    needed, (reference, *others) = {entry.id: entry.expected[0].name for entry in entries}, free
    origins = []
    for label, cells in free.items():
        for size, rows in cells.items():
            found = [_origin(row, needed[row["id"]], trained) for row in rows]
            shares = (
                proportion([x == kind for x in found]).percent() for kind in ("right", "pool", "training", "none")
            )
            origins.append((label, size, *shares))
    first = [
        (size, proportion([row["pool"][0] == needed[row["id"]] for row in rows]).percent())
        for size, rows in free[reference].items()
    ]
    gaps = [(name, k, *_differences(rows, free[reference][k])) for name in others for k, rows in free[name].items()]
    effects = [
        (name, size, *_differences(rows, free[name][size]))
        for name, cells in constrained.items()
        for size, rows in cells.items()
        if size in free[name]
    ]
    points = [f"{RATES[key]}, points" for key in COMPARED]
    sections = [
        table(["First name written", "Tools", "Right, %", "Another of the pool", "From training", "Other"], origins),
        table(["Tools", "The pool's first tool is the right one, %"], first),
        table([f"Lead over {reference}", "Tools", *points], gaps),
    ]
    if effects:
        sections.append(table(["Gain from constraining names", "Tools", *points], effects))
    if styles and TEMPLATE in styles.values():  # the models may then have been shown different prompts
        sections.append(table(["Model", "Style of its prompts"], list(styles.items())))
    if served:
        leads = [
            (name, k, *_differences(rows, served[reference][k])) for name in others for k, rows in served[name].items()
        ]
        lead = table([f"Lead over {reference}", "Tools", *points], leads)
        sections += ["With --grammar or --select:\n", write_report(folder, served, False, "report-served", f"\n{lead}")]
    return write_report(folder, free, False, more="".join(f"\n{section}" for section in sections))
