"""The tables of a selection study, and its plot against length."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from read_twice.studies.plots import curve, doubling, panels
from read_twice.studies.runner import Row
from read_twice.studies.selection.tasks import LongTask
from read_twice.support.files import write_text
from read_twice.support.statistics import paired_difference, proportion, table

Cells = dict[str, list[Row]]  # by method, in the order of the task's cases
MEASURES = {"kept": "answer kept", "correct": "accuracy"}
COSTS = {  # each column's field in a row, its factor, and its digits
    "Keys, ms a token": ("key_seconds", 1000, 2),
    "Keys, bytes a token": ("key_bytes", 1, 0),
    "Selecting, ms a question": ("selecting_seconds", 1000, 0),
}


def write_selection_report(folder: Path, results: Sequence[tuple[LongTask, Cells]], remarks: str) -> str:
    """Writes report.md, which it returns, and report.png. Leads are those of a task's first method."""
    lines = [line for task, cells in results for line in _lines(task.name, task.tokens, cells)]
    for task, cells in results:
        if hardest := _least_overlap(task):
            part = {method: [rows[index] for index in hardest] for method, rows in cells.items()}
            lines += _lines(f"{task.name}: the third with fewest shared words", task.tokens, part)
    rated = ["Answer kept, %", "The first's lead", "Accuracy, %", "The first's lead"]
    report = table(["Task", "Tokens", "Method", "Questions", *rated, "Tokens a question", *COSTS], lines) + remarks
    _plot(folder / "report.png", results)
    write_text(folder / "report.md", report)
    return report


def _least_overlap(task: LongTask) -> list[int]:
    overlaps = {index: case.overlap for index, case in enumerate(task.cases) if case.overlap is not None}
    return sorted(overlaps, key=overlaps.__getitem__)[: round(len(overlaps) / 3)]


def _lines(title: str, tokens: int, cells: Cells) -> list[list[object]]:
    lines: list[list[object]] = []
    for method, rows in cells.items():
        first, rates = next(iter(cells.values())), []
        for measure in MEASURES:
            own, leader = ([row[measure] for row in part] for part in (rows, first))
            rates += [proportion(own).percent(), "" if rows is first else paired_difference(leader, own).percent("+")]
        cost = fmean(row["tokens"] for row in rows)
        lines.append([title, f"{tokens:,}", method, len(rows), *rates, f"{cost:,.0f}", *_costs(rows)])
    return lines


def _costs(rows: list[Row]) -> list[str]:
    """Blank for the teacher's methods, and for rows that an earlier release wrote."""
    cells = []
    for field, factor, digits in COSTS.values():
        known = [row[field] for row in rows if field in row]
        cells.append(f"{factor * fmean(known):,.{digits}f}" if known else "")
    return cells


def _plot(path: Path, results: Sequence[tuple[LongTask, Cells]]) -> None:
    series = list(dict.fromkeys(task.series for task, _ in results))
    with panels(path, len(series), len(MEASURES)) as plots:
        places = ((name, measure) for name in series for measure in MEASURES)
        for axes, (name, measure) in zip(plots, places, strict=True):
            members = sorted(((t.tokens, cells) for t, cells in results if t.series == name), key=lambda pair: pair[0])
            for method in dict.fromkeys(method for _, cells in members for method in cells):
                found = {tokens: cells[method] for tokens, cells in members if method in cells}
                curve(axes, method, {n: proportion([row[measure] for row in rows]) for n, rows in found.items()})
            doubling(axes, [tokens for tokens, _ in members])
            axes.set(xlabel="tokens in the document", ylabel=f"{MEASURES[measure]}, %", ylim=(-3, 103))
            axes.set_title(name, parse_math=False)
        plots[0].figure.legend(*plots[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
