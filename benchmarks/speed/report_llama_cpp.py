"""The table and the plot of our number formats beside llama.cpp's."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

WORKS = ("decode", "prefill", "first answer", "later answer", "decode beside a busy process")
RIVALS = {"float32": "F32", "int8": "Q8_0", "int8, 16-bit window": "Q8_0", "int4": "Q4_0"}


class Match(NamedTuple):
    """Speeds are medians, in tokens a second. `rival` is llama.cpp's type and settings.

    `ratios` has one for each turn. `of_memory` is our speed over that of only reading our bytes.
    """

    ours: float
    theirs: float
    rival: str
    ratios: list[float]
    of_memory: float | None

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def cells(self) -> list[str]:
        spread = f" ({min(self.ratios):.2f} to {max(self.ratios):.2f})" * (len(self.ratios) > 1)
        share = "" if self.of_memory is None else f"{self.of_memory:.0%}"
        return [figure(self.ours), figure(self.theirs), f"{self.ratio:.2f}{spread}", self.rival, share]


Matches = dict[tuple[str, str, str], dict[int, Match]]  # by model, work and our format, and then by threads


def title(case: dict) -> str:
    if case["work"].endswith("answer"):
        return f"{case['work']} of {case['tokens']} tokens about {case['length']:,}"
    if case["work"] == "prefill":
        return f"prefill of {case['length']:,}"
    return f"batch {case['batch']} " * (case["batch"] > 1) + f"{case['work']}, after {case['length']:,}"


def matches(rows: list[dict]) -> Matches:
    """Each of our formats meets its like at that one's best settings. In prefill it meets the fastest of any type."""
    found: Matches = defaultdict(dict)
    for row in sorted(rows, key=lambda r: (r["case"]["model"], WORKS.index(r["case"]["work"]), r["case"]["batch"])):
        case = row["case"]
        times = {name: result.get("times", [result["seconds"]]) for name, result in row["results"].items()}
        speeds = {name: case["tokens"] / statistics.median(own) for name, own in times.items()}
        for kind, like in RIVALS.items():
            if ours := speeds.get(f"ours, {kind}"):
                start = "llama.cpp, " if case["work"] == "prefill" else f"llama.cpp, {like},"
                rival = max((name for name in speeds if name.startswith(start)), key=speeds.__getitem__)
                ratios = [a / b for a, b in zip(times[rival], times[f"ours, {kind}"], strict=False)]
                of_memory = ours / speeds["memory alone"] if kind == "int8" and "memory alone" in speeds else None
                match = Match(ours, speeds[rival], rival.removeprefix("llama.cpp, "), ratios, of_memory)
                found[case["model"], title(case), kind][case["threads"]] = match
    return found


def thread_counts(found: Matches) -> dict[int, str]:
    counts = sorted({count for by_threads in found.values() for count in by_threads})
    return {count: f"{count} thread" + "s" * (count > 1) for count in counts}


def figure(speed: float) -> str:
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"


def table(found: Matches) -> None:
    counts = thread_counts(found)
    print("Tokens a second. A ratio above 1 means that ours is faster.")
    print("It is the median over the turns, with the lowest and the highest in brackets.\n")
    columns = "".join(
        f" Ours, {label} | llama.cpp | Ratio | Its type and settings | Of memory's speed |" for label in counts.values()
    )
    print(f"| Model | Work | Weights |{columns}\n|---|---|---|" + "--:|--:|--:|---|--:|" * len(counts))
    for names, by_threads in found.items():
        cells = list(names)
        for match in map(by_threads.get, counts):
            cells += match.cells() if match else [""] * 5
        print(f"| {' | '.join(cells)} |")
    print()


def plot(found: Matches, path: Path) -> None:
    counts, models = thread_counts(found), list(dict.fromkeys(model for model, _, _ in found))
    groups = [[names for names in found if names[0] == model] for model in models]
    canvas = Figure(figsize=(10, 1.5 + 0.42 * len(found)), layout="constrained")
    panels = canvas.subplots(len(models), sharex=True, squeeze=False, height_ratios=list(map(len, groups)))[:, 0]
    ratios, height = [match.ratio for each in found.values() for match in each.values()], 0.8 / len(counts)
    for axes, model, group in zip(panels, models, groups, strict=True):
        for index, (count, label) in enumerate(counts.items()):
            shown = {place: found[names][count] for place, names in enumerate(group) if count in found[names]}
            places = [place - 0.4 + (index + 0.5) * height for place in shown]
            widths = [match.ratio - 1 for match in shown.values()]
            axes.barh(places, widths, height, left=1, label=label, color=f"C{index}")
            for place, match in zip(places, shown.values(), strict=True):
                text = f"  {match.ratio:.2f}x ({figure(match.ours)} : {figure(match.theirs)})"
                axes.text(max(match.ratio, 1), place, text, va="center", fontsize=8)
        axes.set_yticks(range(len(group)), [f"{work}: {kind}" for _, work, kind in group])
        axes.set_xscale("log", base=2)
        axes.set(title=model, ylim=(len(group) - 0.5, -0.5), xlim=(min(1, *ratios) / 1.3, max(1, *ratios) * 3))
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.axvline(1, color="black", linewidth=1)
    panels[0].legend()
    panels[-1].set_xlabel("our speed over llama.cpp's (in brackets, tokens a second of each)")
    canvas.savefig(path, dpi=90)
