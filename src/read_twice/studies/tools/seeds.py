"""Reports a study's models over the seeds of their fine-tuning."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from read_twice.studies.experiments.experiment import over_seeds
from read_twice.studies.tools.report import RATES, Results, plot_rates
from read_twice.support.files import write_text
from read_twice.support.statistics import Estimate, pooled_mean, table

NAME = "report-seeds"


def _shares(seeds: Sequence[Results], label: str, size: int, rate: str) -> list[float]:
    return [fmean(row[rate] for row in results[label][size]) for results in seeds]


def _tables(title: str, seeds: Sequence[Results]) -> str:
    """Each model's rates, and then its lead over the first model, seed by seed."""
    reference = next(iter(seeds[0]))
    rates = []
    leads = []
    for label, cells in seeds[0].items():
        for size in cells:
            rates.append((label, size, *(over_seeds(_shares(seeds, label, size, rate)).percent() for rate in RATES)))
            if label != reference:
                leads.append((label, size, *(_lead(seeds, label, reference, size, rate) for rate in RATES)))
    rate_table = table([title, "Tools", *(f"{name}, %" for name in RATES.values())], rates)
    lead_table = table([f"Lead over {reference}", "Tools", *(f"{name}, points" for name in RATES.values())], leads)
    return f"{rate_table}\n{lead_table}"


def _lead(seeds: Sequence[Results], label: str, reference: str, size: int, rate: str) -> str:
    pairs = zip(_shares(seeds, label, size, rate), _shares(seeds, reference, size, rate), strict=True)
    return pooled_mean([own - other] for own, other in pairs).percent("+")


def _plot(path: Path, seeds: Sequence[Results]) -> None:
    def rates(label: str, size: int) -> dict[str, Estimate]:
        return {title: over_seeds(_shares(seeds, label, size, rate)) for rate, title in RATES.items()}

    curves = {label: {size: rates(label, size) for size in cells} for label, cells in seeds[0].items()}
    plot_rates(path, curves, list(RATES.values()))


def write_seed_report(folder: Path, decodings: Mapping[str, Sequence[Results]]) -> str:
    """Writes tables, which it returns, and a plot of the first decoding. Intervals are Student's, over the seeds.

    Args:
        folder: of the study.
        decodings: by the title of a way to decode, each seed's results.
    """
    report = "\n".join(_tables(title, seeds) for title, seeds in decodings.items())
    _plot(folder / f"{NAME}.png", next(iter(decodings.values())))
    write_text(folder / f"{NAME}.md", report)
    return report
