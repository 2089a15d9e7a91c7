"""The table and the plots of recall results."""

from pathlib import Path
from statistics import fmean

from read_twice.studies.plots import panels
from read_twice.studies.recall.suite import AVERAGED
from read_twice.studies.runner import Row
from read_twice.support.files import write_text
from read_twice.support.statistics import paired_difference, proportion, table

Results = dict[str, dict[str, list[Row]]]  # by task, then by prompt; a task's rows are in one order
COSTS = {"tokens": "tokens a question", "seconds": "seconds a question"}


def write_report(folder: Path, results: Results) -> str:
    """Writes report.md, which it returns, and report.png. Leads are over the first prompt."""
    lines, (first, *_) = [], (ways := list(next(iter(results.values()))))
    for task, cells in results.items():
        for way, rows in cells.items():
            correct = [row["correct"] for row in rows]
            lead = paired_difference(correct, [row["correct"] for row in cells[first]]).percent("+")
            echoes = [row["repeats_prompt"] for row in rows if not row["correct"]]
            tokens, seconds = (fmean(row[key] for row in rows) for key in COSTS)
            rates = proportion(correct).percent(), lead * (way != first), proportion(echoes).percent() if echoes else ""
            lines.append((task, way, len(rows), *rates, f"{tokens:,.0f}", f"{seconds:.2f}"))
    rated = ["Accuracy, %", f"Lead over {first}", "Wrong answers that repeat the prompt, %"]
    report = table(["Task", "Prompt", "Questions", *rated, "Tokens", "Seconds"], lines)
    if set(AVERAGED) <= set(results):
        means = {way: fmean(fmean(row["correct"] for row in results[task][way]) for task in AVERAGED) for way in ways}
        report += "\n" + table(["Prompt", "Nine-column average, %"], ((w, f"{100 * m:.1f}") for w, m in means.items()))
    with panels(folder / "report.png", len(results), len(COSTS)) as plots:
        places = ((task, cost) for task in results for cost in COSTS)
        for axes, (task, cost) in zip(plots, places, strict=True):
            spent = {way: fmean(row[cost] for row in rows) for way, rows in results[task].items()}
            for number, (way, rows) in enumerate(results[task].items()):
                value, low, high = (100 * part for part in proportion([row["correct"] for row in rows]))
                bar = [[max(0, value - low)], [max(0, high - value)]]
                axes.errorbar(spent[way], value, bar, fmt="os"[number // 10], label=way, elinewidth=0.8)
            axes.set(xlabel=COSTS[cost], ylabel="accuracy, %", ylim=(0, None))
            is_wide = max(spent.values()) > 20 * min(spent.values())  # as with iterative encoding
            axes.set(**{"xscale": "log"} if is_wide else {"xlim": (0, None)})
            axes.set_title(task, parse_math=False)
        plots[0].figure.legend(*plots[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    write_text(folder / "report.md", report)
    return report
