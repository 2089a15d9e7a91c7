"""The table and the plots of tool-calling results."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from read_twice.studies.plots import curve, doubling, panels
from read_twice.studies.runner import Row
from read_twice.support.files import write_text
from read_twice.support.statistics import Estimate, proportion, table

RATES = {
    "correct": "Accuracy",
    "names_correct": "Right name",
    "hallucinated": "Hallucination",
    "malformed": "Malformed",
}
RETRIEVAL_RATES = ("Retriever recall", "Accuracy when retrieved")
OWN_TOOLS = 0  # in place of a pool size: each question has the tools that its record offers

Results = dict[str, dict[int, list[Row]]]  # by the label of a curve, then by pool size


def _rates(rows: list[Row]) -> dict[str, Estimate | None]:
    rates: dict[str, Estimate | None] = {title: proportion([row[key] for row in rows]) for key, title in RATES.items()}
    retrieved = [row["correct"] for row in rows if row["retrieved"]]
    recall = proportion([row["retrieved"] for row in rows])
    given = proportion(retrieved) if retrieved else None
    return rates | dict(zip(RETRIEVAL_RATES, (recall, given), strict=True))


def write_report(folder: Path, results: Results, is_imperfect: bool, name: str = "report", more: str = "") -> str:
    """Writes a table followed by `more`, which it returns, and plots of each rate against the pool size."""
    titles = [*RATES.values(), *RETRIEVAL_RATES * is_imperfect]
    curves = {label: {size: _rates(rows) for size, rows in cells.items()} for label, cells in results.items()}
    lines = [
        (
            label,
            size or "own",
            len(results[label][size]),
            *(rate.percent() if (rate := rates[t]) else "" for t in titles),
        )
        for label, cells in curves.items()
        for size, rates in cells.items()
    ]
    report = table(["", "Tools", "Questions", *(f"{title}, %" for title in titles)], lines)
    proposals = sum(row.get("proposed", False) for cells in results.values() for rows in cells.values() for row in rows)
    if proposals:
        report += f"\nProposals, which wait for the user's yes, are scored as calls. {proposals:,} replies had one.\n"
    report += more
    write_text(folder / f"{name}.md", report)
    if any(OWN_TOOLS in cells for cells in curves.values()):
        return report
    plot_rates(folder / f"{name}.png", curves, titles)
    return report


def plot_rates(
    path: Path, curves: Mapping[str, Mapping[int, Mapping[str, Estimate | None]]], titles: Sequence[str]
) -> None:
    """Draws each of the rates against the pool size. `curves` go by label, then by size, then by a rate's title."""
    with panels(path, 2, len(titles) // 2) as plots:
        for axes, title in zip(plots, titles, strict=True):
            for label, cells in curves.items():
                curve(axes, label, {size: rate for size, rates in cells.items() if (rate := rates[title])})
            doubling(axes, sorted({size for cells in curves.values() for size in cells}))
            axes.set(xlabel="tools in the pool", ylabel="%", title=title, ylim=(0, None))
        plots[0].figure.legend(*plots[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
