"""Prints RESULTS as Markdown, and draws its plots."""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import VERSION
from benchmarks.speed import report_llama_cpp

PLOTTED = {"prefix attention": "Prefix attention, 16 heads of 64", "generation": "130M model: a prompt and 32 tokens"}


def work_of(row: dict) -> str:
    return ": ".join(row["case"][key] for key in ("model", "work") if key in row["case"])


def table(rows: list[dict]) -> None:
    print("| Work | Batch x length | Threads | Contender | Best, ms | Over ours | First call, ms | Peak, MiB | Runs |")
    print("|---|---|---|---|--:|--:|--:|--:|--:|")
    for row in sorted(
        rows, key=lambda row: [work_of(row), *(row["case"].get(key, 0) for key in ("batch", "length", "threads"))]
    ):
        case, ours = row["case"], row["results"].get("ours")
        start = f"{work_of(row)} | {case['batch']} x {case['length']} | {case.get('threads', '')}"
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path, nargs="?", help="an image of time and memory against length")
    parser.add_argument("--quantized-plot", type=Path, metavar="PATH", help="an image of our speed over llama.cpp's")
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.results.read_text().splitlines()]
    if any(row["version"] > VERSION for row in rows):
        sys.exit("These results were written by a newer benchmark; update the checkout.")
    matches = report_llama_cpp.matches([row for row in rows if "model" in row["case"]])
    if args.quantized_plot and not matches:
        parser.error(f"{args.results} holds nothing of the `quantized` suite")
    if args.plot and not PLOTTED.keys() <= {row["case"]["work"] for row in rows}:
        parser.error(f"{args.results} holds nothing of the `lengths` suite")
    print(
        "# All benchmark results\n\nWritten by `benchmarks/speed/report.py`; "
        "[Speed and memory](../../docs/results/speed.md) gives the method.\n"
    )
    for machine in {json.dumps(row["machine"]) for row in rows}:
        print(", ".join(f"{name} {value}" for name, value in json.loads(machine).items()), end="\n\n")
    if matches:
        print("## Beside llama.cpp\n")
        report_llama_cpp.table(matches)
        print("## Every time\n")
    table(rows)
    if args.plot:
        plot(rows, args.plot)
    if args.quantized_plot:
        report_llama_cpp.plot(matches, args.quantized_plot)


if __name__ == "__main__":
    main()
