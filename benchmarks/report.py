"""Prints RESULTS as Markdown, and plots time and memory against length: report.py RESULTS [PLOT.png]"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from harness import VERSION
from matplotlib.figure import Figure

PLOTTED = {"prefix attention": "Prefix attention, 16 heads of 64", "generation": "130M model: a prompt and 32 tokens"}


def table(rows: list[dict]) -> None:
    print("| Work | Batch x length | Threads | Contender | Best, ms | Over ours | First call, ms | Peak, MiB | Runs |")
    print("|---|---|---|---|--:|--:|--:|--:|--:|")
    for row in sorted(
        rows, key=lambda row: [row["case"].get(key, 0) for key in ("work", "batch", "length", "threads")]
    ):
        case, ours = row["case"], row["results"].get("ours")
        start = f"{case['work']} | {case['batch']} x {case['length']} | {case.get('threads', '')}"
        for name, result in row["results"].items():
            ratio = f"{result['seconds'] / ours['seconds']:.2f}" if ours else ""
            peak = "" if result["peak_mib"] is None else f"{result['peak_mib']:.0f}"
            times = f"{result['seconds'] * 1000:.2f} | {ratio} | {result['first_seconds'] * 1000:.0f}"
            print(f"| {start} | {name} | {times} | {peak} | {result['runs']} |")
            start = " | | "


def plot(rows: list[dict], path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    threads = max(row["case"].get("threads", 0) for row in rows)
    for column, (work, title) in zip(figure.subplots(2, 2).T, PLOTTED.items(), strict=True):
        cases = [row for row in rows if row["case"]["work"] == work and row["case"].get("threads", 0) == threads]
        batches = [row["case"]["batch"] for row in cases]
        batch, lines = max(batches, key=batches.count), defaultdict(list)
        for row in sorted(cases, key=lambda row: row["case"]["length"]):
            for name, result in row["results"].items() if row["case"]["batch"] == batch else ():
                lines[name].append((row["case"]["length"], result))
        for axes, key, label in zip(
            column, ("seconds", "peak_mib"), ("seconds", "added peak memory, MiB"), strict=True
        ):
            for name, points in lines.items():
                axes.plot([length for length, _ in points], [result[key] for _, result in points], "o-", label=name)
            axes.set(xscale="log", yscale="log", xlabel="tokens", ylabel=label, title=f"{title}, batch {batch}")
            axes.grid(alpha=0.3)
            axes.legend()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    rows = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    if any(row["version"] > VERSION for row in rows):
        sys.exit("These results were written by a newer benchmark; update the checkout.")
    print("# All benchmark results\n\nWritten by `benchmarks/report.py`; [speed.md](speed.md) gives the method.\n")
    for machine in {json.dumps(row["machine"]) for row in rows}:
        print(", ".join(f"{name} {value}" for name, value in json.loads(machine).items()), end="\n\n")
    table(rows)
    if len(sys.argv) > 2:
        plot(rows, Path(sys.argv[2]))
