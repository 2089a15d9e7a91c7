"""A user's changes to a recipe."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from read_twice.studies.tools.recipes import RECIPES, Arm, Part
from read_twice.support.checks import require

# In `Changes` and in `Part`.
SAME_FIELDS = ("data", "scales", "pool_sizes", "betas", "limit", "max_records", "lora", "style")


@dataclass(frozen=True)
class Changes:
    """None keeps what the recipe says.

    `model` is a model with gates to sweep in place of the recipe's, and `baselines` are the folders or hub ids of those
    to compare it with. The other fields replace those of `Part`.
    """

    model: str | None = None
    baselines: Sequence[str] | None = None
    data: Sequence[str] | None = None
    scales: Sequence[float] | None = None
    pool_sizes: Sequence[int] | None = None
    betas: Sequence[float] | None = None
    limit: int | None = None
    max_records: int | None = None
    lora: int | None = None
    style: str | None = None

    def applied_to(self, part: Part) -> Part:
        fields: dict[str, Any] = {name: value for name in SAME_FIELDS if (value := getattr(self, name)) is not None}
        if self.model:
            fields["gated"] = self.model
        if self.baselines:
            fields["baselines"] = tuple(_baseline(source) for source in self.baselines)
        if self.pool_sizes and part.constrained_sizes:
            still_measured = [size for size in part.constrained_sizes if size in self.pool_sizes]
            fields["constrained_sizes"] = still_measured or self.pool_sizes[:1]
        return dataclasses.replace(part, **fields)


def _baseline(source: str) -> Arm:
    label = re.sub(r"[^\w.-]+", "-", Path(source).name).strip(".")
    return Arm(f"baseline-{label}", source)


def chosen_parts(recipe: str, wanted: str | None, changes: Changes) -> dict[str, Part]:
    """The recipe's part `wanted`, or all of them, changed and checked."""
    require(wanted in (None, *RECIPES[recipe]), f"The recipe {recipe} has no part {wanted}.")
    parts = {name: changes.applied_to(part) for name, part in RECIPES[recipe].items() if wanted in (None, name)}
    for part in parts.values():
        require(part.data, "Name the tool calls to train on with --data.")
        require(len({arm.name for arm in part.arms}) == len(part.arms), "Two models have the same name; rename one.")
    return parts
