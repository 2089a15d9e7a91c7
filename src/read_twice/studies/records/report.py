"""The tables and the figure of the models that fill in fields."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from read_twice.studies.experiments.experiment import over_seeds
from read_twice.studies.plots import curve, doubling, panels
from read_twice.studies.records.evaluation import Verdicts
from read_twice.support.files import write_text
from read_twice.support.statistics import paired_difference, pooled_mean, proportion, table

READS = {1: "once", 2: "twice"}


class Outcome(NamedTuple):
    """What one trained model is, and how it did. Verdicts are by how many times it read the prompt.

    Attributes:
        parameters: their number.
        state_bytes: None for a Transformer, whose state grows.
        real: on each kind of real record.
        invented: on invented records, by `length_title`.
    """

    parameters: int
    state_bytes: int | None
    real: dict[int, Verdicts]
    invented: dict[int, Verdicts]

    def pooled(self, repeats: int) -> list[bool]:
        """Returns the verdicts on all real records."""
        return [verdict for verdicts in self.real[repeats].values() for verdict in verdicts]


Compared = Mapping[str, Sequence[Outcome]]  # by name, then by seed


def length_title(field_count: int) -> str:
    return f"{field_count} invented fields"


def _overall(totals: Sequence[float]) -> str:
    """The mean over seeds, with Student's interval if there are several."""
    return over_seeds(totals).percent() if len(totals) > 1 else f"{100 * totals[0]:.0f}"


def _compared_table(compared: Compared, kinds: Sequence[str]) -> str:
    lines = []
    for name, seeds in compared.items():
        size = "grows" if seeds[0].state_bytes is None else round(seeds[0].state_bytes / 1000)
        for repeats in seeds[0].real:
            by_kind = [round(100 * fmean(fmean(seed.real[repeats][kind]) for seed in seeds)) for kind in kinds]
            totals = [fmean(seed.pooled(repeats)) for seed in seeds]
            each = ", ".join(f"{100 * total:.0f}" for total in totals)
            described = name, READS[repeats], f"{seeds[0].parameters:,}", size
            lines.append((*described, *by_kind, _overall(totals), each))
    return table(["Model", "Reads", "Parameters", "State, kB", *kinds, "All, %", "Each seed"], lines)


def _lead(ahead: Sequence[Outcome], repeats: int, behind: Sequence[Outcome]) -> str:
    """The mean lead over models that read once, with Student's interval over the seeds that both have."""
    leads = [fmean(one.pooled(repeats)) - fmean(other.pooled(1)) for one, other in zip(ahead, behind, strict=False)]
    return pooled_mean([lead] for lead in leads).percent("+")


def _leads_table(compared: Compared) -> str:
    baseline = next(iter(compared))
    lines = []
    for name, seeds in compared.items():
        for repeats in seeds[0].real if name != baseline else ():
            over_itself = _lead(seeds, repeats, seeds) if repeats > 1 else ""
            lines.append((name, READS[repeats], _lead(seeds, repeats, compared[baseline]), over_itself))
    return table(["Model", "Reads", f"Lead over {baseline}, points", "Over its own reading once"], lines)


def shipped_table(shipped: Mapping[str, Outcome]) -> str:
    """Returns each model's accuracy, with intervals over the questions."""
    kinds = list(next(iter(shipped.values())).real[1])
    lines = []
    for name, outcome in shipped.items():
        for repeats, verdicts in outcome.real.items():
            by_kind = [round(100 * fmean(verdicts[kind])) for kind in kinds]
            gain = paired_difference(outcome.pooled(repeats), outcome.pooled(1)).percent("+") if repeats > 1 else ""
            lines.append((name, READS[repeats], *by_kind, proportion(outcome.pooled(repeats)).percent(), gain))
    return table(["Model", "Reads", *kinds, "All, %", "Gain from reading twice"], lines)


def _plot(path: Path, compared: Compared, shipped: Mapping[str, Outcome], tokens: Mapping[int, int]) -> None:
    """`tokens` is the mean length of a record, by its number of fields. Bands are over the questions of all seeds."""
    groups = {"Compared": compared, "Shipped": {name: [outcome] for name, outcome in shipped.items()}}
    with panels(path, 1, len(groups), height=4.6) as plots:
        for axes, (title, models) in zip(plots, groups.items(), strict=True):
            for name, seeds in models.items():
                for repeats in seeds[0].invented:
                    points = {}
                    for field_count, length in tokens.items():
                        by_seed = [seed.invented[repeats][length_title(field_count)] for seed in seeds]
                        points[length] = proportion([verdict for verdicts in by_seed for verdict in verdicts])
                    curve(axes, name + ", twice" * (repeats > 1), points)
            doubling(axes, list(tokens.values()))
            axes.set(xlabel="tokens in the record", ylabel="exact answers, %", title=title, ylim=(0, 100))
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=3, fontsize=8, frameon=False)


def write_report(folder: Path, compared: Compared, shipped: Mapping[str, Outcome], tokens: Mapping[int, int]) -> str:
    """Writes figure.png and report.md, which it returns."""
    verdicts = next(iter(compared.values()))[0].real[1]
    counts = table(["Real records", "Questions"], [(kind, len(own)) for kind, own in verdicts.items()])
    report = "\n".join(
        [counts, _compared_table(compared, list(verdicts)), _leads_table(compared), shipped_table(shipped)]
    )
    _plot(folder / "figure.png", compared, shipped, tokens)
    write_text(folder / "report.md", report)
    return report
