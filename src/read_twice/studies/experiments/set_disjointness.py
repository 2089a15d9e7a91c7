"""Name the one token that two sets share. A causal model must store the first set, so their order matters to it."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

from read_twice.studies.experiments.bottleneck import state_bytes
from read_twice.studies.experiments.experiment import Experiment, having
from read_twice.studies.experiments.fitting import Batch, Fitting, accuracy, generator
from read_twice.studies.plots import panels
from read_twice.studies.runner import Row
from read_twice.studies.small_models import new_model
from read_twice.support.statistics import table

RESERVED = 4  # ids; 1, 2 and 3 mark the parts
READINGS = ("causal", "repeated", "prefix")
Sizes = tuple[tuple[int, int], ...]


def draw_sets(
    rng: torch.Generator, count: int, vocab_size: int, first: int, second: int, repeats: int = 1, fillers: int = 0
) -> Batch:
    """1, A, 2, B, 3, with `fillers` zeros after each set."""
    tokens = torch.rand(count, vocab_size - RESERVED, generator=rng).topk(first + second).indices + RESERVED
    a, b = tokens.split([first, second], dim=1)
    shared = a.gather(1, torch.randint(first, (count, 1), generator=rng))
    b = b.scatter(1, torch.randint(second, (count, 1), generator=rng), shared)
    one, two, three = (torch.full((count, 1), mark) for mark in (1, 2, 3))
    gap = torch.zeros(count, fillers, dtype=torch.long)
    return Batch(torch.cat([one, a, gap, two, b, gap] * repeats + [three], dim=1), shared)


@dataclass(frozen=True)
class SetDisjointness(Experiment):
    """`shapes` are widths with feature sizes. Set sizes are short, then long, and are used in both orders.

    The rate and the seed are chosen for each model on fresh draws of the training sizes.
    """

    vocab_size: int
    shapes: Sizes
    trained: Sizes
    tested: Sizes
    fittings: tuple[Fitting, ...]
    seeds: int
    questions: int = 1000

    def runs(self, seed: int) -> list[Row]:
        grid = itertools.product(self.shapes, READINGS, range(len(self.fittings)), range(seed, seed + self.seeds))
        return [{"width": w, "features": f, "reading": r, "fitting": i, "seed": s} for (w, f), r, i, s in grid]

    def measure(self, run: Row, checkpoint: Path) -> Row:
        model = new_model(
            "jrt", run["seed"], vocab_size=self.vocab_size, hidden_size=run["width"], num_hidden_layers=4,
            layer_types=["conv", "linear_attention"] * 2, intermediate_size=0, num_attention_heads=2,
            feature_dim=run["features"], use_encoder=run["reading"] == "prefix", encoder_length=None,
            use_official_mask=False, initializer_range=run["width"] ** -0.5,
        )  # fmt: skip
        repeats = 1 + (run["reading"] == "repeated")
        both_orders = [*self.trained, *(s[::-1] for s in self.trained)]

        def draw(rng: torch.Generator, count: int) -> Batch:
            first, second = both_orders[int(torch.randint(len(both_orders), (), generator=rng))]
            return draw_sets(rng, count, self.vocab_size, first, second, repeats)

        def score(name: str, sizes: list[tuple[int, int]]) -> float:
            batches = (draw_sets(generator(name, s), self.questions, self.vocab_size, *s, repeats) for s in sizes)
            return fmean(accuracy(model, batch) for batch in batches)

        self.fittings[run["fitting"]].run(model, draw, run["seed"], checkpoint)
        return {
            "bytes": state_bytes(model),
            "validation": score("validation", both_orders),
            "short_first": score("test", list(self.tested)),
            "long_first": score("test", [sizes[::-1] for sizes in self.tested]),
        }

    def report(self, rows: list[Row], figure: Path) -> str:
        lines = []
        with panels(figure, 1, 2) as (left, right):
            for reading in READINGS:
                groups = (having(rows, reading=reading, width=width, features=size) for width, size in self.shapes)
                best = sorted((max(g, key=lambda r: r["validation"]) for g in groups), key=lambda r: r["bytes"])
                points = [(row["bytes"], 100 * row["short_first"], 100 * row["long_first"]) for row in best]
                left.plot([p[0] for p in points], [(p[1] + p[2]) / 2 for p in points], "o-", label=reading)
                right.plot([p[0] for p in points], [p[1] - p[2] for p in points], "o-")
                lines += [(reading, f"{size:,}", f"{a:.1f}", f"{b:.1f}", f"{a - b:+.1f}") for size, a, b in points]
            left.set(xscale="log", xlabel="state, bytes", ylabel="%", title="Accuracy")
            right.set(
                xscale="log", xlabel="state, bytes", ylabel="points", title="Short set first, less long set first"
            )
            right.axhline(0, color="grey", linewidth=0.5)
            left.legend()
        return table(["Reading", "State, bytes", "Short set first, %", "Long set first, %", "Gap"], lines)


PRESETS = {
    "paper": SetDisjointness(
        2048,
        tuple(itertools.product((36, 48, 64, 96, 128), (4, 8, 16, 24))),
        ((4, 16), (8, 32), (16, 64), (4, 128), (16, 256), (4, 256)),
        ((1, 32), (4, 32), (4, 128), (16, 256), (4, 256), (16, 512), (4, 512), (8, 768), (16, 768), (4, 768)),
        tuple(Fitting(90_000, 128, rate) for rate in (1e-4, 5e-4, 8e-4)),
        seeds=2,
    ),
    "small": SetDisjointness(
        64,
        ((24, 2), (32, 4), (48, 8)),
        ((1, 4), (2, 8), (2, 16)),
        ((2, 16), (2, 32)),
        (Fitting(1500, 48, 1e-2, muon=True),),
        seeds=2,
    ),
}
