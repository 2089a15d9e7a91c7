"""One training example, and a batch of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from read_twice.runtime.labels import IGNORE
from read_twice.support.checks import require

PADDING = {"labels": IGNORE, "mlm_targets": IGNORE, "official_mask": 1}  # anything else is padded with zeros


@dataclass
class Example:
    """A document whose first `prefix` tokens are its prefix. `extra` holds further per-token model inputs."""

    input_ids: Tensor
    labels: Tensor
    prefix: int
    extra: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def supervised_from(cls, input_ids: Tensor, start: int) -> "Example":
        return cls(input_ids, input_ids.masked_fill(torch.arange(len(input_ids)) < max(start, 1), IGNORE), start)

    def columns(self) -> dict[str, Tensor]:
        positions = torch.arange(len(self.input_ids))
        own = {"input_ids": self.input_ids, "labels": self.labels, "position_ids": positions}
        return own | {"prefix_mask": positions < self.prefix} | self.extra


def documents(feature: Mapping[str, Any]) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The ids of each document in a tokenized record, and which of them are supervised if the record says."""
    ids = torch.as_tensor(feature["input_ids"], dtype=torch.long)
    flags = [torch.as_tensor(feature[key]) != 0 for key in ("completion_mask", "assistant_masks") if key in feature]
    flags += [torch.as_tensor(feature["labels"]) != IGNORE] if "labels" in feature else []
    real = torch.as_tensor(feature.get("attention_mask", torch.ones_like(ids))) != 0
    require(
        ids.dim() == 1 and all(column.shape == ids.shape for column in (real, *flags)),
        "A tokenized record needs one flat list of `input_ids`, and labels and masks of the same length.",
    )
    supervised = torch.stack(flags).all(0)[real] if flags else None
    require(real.any(), "A tokenized record has no tokens; filter out empty records.")
    sizes = [int(size) for size in feature.get("seq_lengths", [real.sum()])]  # as TRL packs them
    parts = ids[real].split(sizes)
    return zip(parts, [None] * len(parts) if supervised is None else supervised.split(sizes), strict=True)


def collate(examples: Sequence[Example], packing: bool) -> dict[str, Tensor]:
    """One packed row, or one right-padded row for each example."""
    rows = [example.columns() for example in examples]
    names = list(dict.fromkeys(name for row in rows for name in row))
    for name in names:
        template = next(row[name] for row in rows if name in row)
        for row in rows:
            row.setdefault(name, template.new_full(row["input_ids"].shape, PADDING.get(name, 0)))
    if packing:
        return {name: torch.cat([row[name] for row in rows])[None] for name in names}
    names.remove("position_ids")
    batch = {name: pad_sequence([row[name] for row in rows], True, PADDING.get(name, 0)) for name in names}
    return batch | {"attention_mask": pad_sequence([torch.ones_like(row["input_ids"]) for row in rows], True)}
