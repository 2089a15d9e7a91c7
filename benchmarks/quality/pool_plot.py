"""Plots accuracy against the pool's size, with a curve for each folder that `read-twice tools eval` wrote."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from read_twice.studies.plots import curve, doubling, panels
from read_twice.support.statistics import proportion


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path)
    parser.add_argument("runs", nargs="+", metavar="LABEL=FOLDER")
    args = parser.parse_args()
    sizes = set[int]()
    with panels(args.plot, 1, 2) as (calls, names):
        for label, folder in (run.split("=") for run in args.runs):
            by_size = defaultdict(list)
            for row in map(json.loads, Path(folder, "predictions.jsonl").read_text().splitlines()):
                by_size[len(row["pool"])].append(row)
            sizes |= by_size.keys()
            for axes, field in ((calls, "correct"), (names, "names_correct")):
                curve(
                    axes, label, {size: proportion([row[field] for row in by_size[size]]) for size in sorted(by_size)}
                )
        for axes, title in ((calls, "The whole call is right, %"), (names, "The tool is right, %")):
            doubling(axes, sorted(sizes))
            axes.set(title=title, xlabel="tools in the pool", ylim=(0, 100))
        calls.legend(fontsize=8, ncols=2)


if __name__ == "__main__":
    main()
