"""The bytes of a quantised matrix, which csrc/quantized.h reads as they lie. Checkpoints store them.

A matrix is padded with zeros to tiles of 16 outputs and groups of 32 inputs. Each tile is one row of bytes: its scales,
padded to a multiple of 64 bytes, then its groups. A group is runs of [16 outputs, 4 inputs], which is what one integer
dot-product instruction takes.

- Eight bits: a weight is (byte - 128) times its output's float32 scale. A group has 8 runs.
- Four bits: a weight is (nibble - 8) times a bfloat16 scale, [groups, 16 outputs]. A group has 4 runs, with its first
  16 inputs in the low nibbles and the others in the high ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

TILE_OUTPUTS = 16
GROUP_INPUTS = 32
RUN_INPUTS = 4
ALIGNMENT = 64
TILES_AT_ONCE = 64  # when packing, so that temporaries stay small
FOUR_BIT_PEAKS = (-7.0, -7.4, -7.7, -8.0, -8.3, -8.6, -9.0)  # where a group's largest weight may land


class Packing(NamedTuple):
    """The sizes of one quantised matrix."""

    bits: int
    inputs: int
    outputs: int

    @property
    def groups(self) -> int:
        return -(-self.inputs // GROUP_INPUTS)

    @property
    def scale_bytes(self) -> int:
        return ALIGNMENT if self.bits == 8 else -(-self.groups // 2) * ALIGNMENT

    @property
    def shape(self) -> tuple[int, int]:
        """Of its bytes: the tiles, and the size of each."""
        return -(-self.outputs // TILE_OUTPUTS), self.scale_bytes + self.groups * GROUP_INPUTS * 2 * self.bits


@torch.no_grad()
def pack_weight(weight: Tensor, bits: int) -> Tensor:
    """`weight` is [outputs, inputs]. Each number goes to the nearest that the format holds."""
    packing = Packing(bits, weight.shape[1], weight.shape[0])
    stored = weight.new_empty(packing.shape, dtype=torch.uint8)  # pieces kept for a `cat` would fragment the heap
    for tiles, rows in zip(stored.split(TILES_AT_ONCE), weight.split(TILES_AT_ONCE * TILE_OUTPUTS), strict=True):
        tiles.copy_(_pack_tiles(rows, packing))
    return stored


def _in_tiles(rows: Tensor, packing: Packing) -> Tensor:
    """From [outputs, inputs] to [tiles, outputs, groups, inputs], padded with zeros."""
    padded = F.pad(rows.float(), (0, -rows.shape[1] % GROUP_INPUTS, 0, -len(rows) % TILE_OUTPUTS))
    return padded.view(-1, TILE_OUTPUTS, packing.groups, GROUP_INPUTS)


def _pack_tiles(rows: Tensor, packing: Packing) -> Tensor:
    groups = _in_tiles(rows, packing)
    if packing.bits == 4:
        scales = four_bit_scales(groups)
        return _as_bytes(nearest_integers(groups, scales.float(), -8, 7), scales, packing)
    scales = groups.abs().amax((2, 3), keepdim=True) / 127
    return _as_bytes(nearest_integers(groups, scales, -127, 127), scales, packing)


def pack_four_bits(integers: Tensor, scales: Tensor) -> Tensor:
    """`integers` are [outputs, inputs], from -8 to 7. `scales` are [outputs, groups], in bfloat16."""
    packing = Packing(4, integers.shape[1], integers.shape[0])
    tiled = F.pad(scales, (0, 0, 0, -len(scales) % TILE_OUTPUTS)).view(-1, TILE_OUTPUTS, packing.groups, 1)
    return _as_bytes(_in_tiles(integers, packing), tiled, packing)


def _as_bytes(integers: Tensor, scales: Tensor, packing: Packing) -> Tensor:
    stored = (integers + 2 ** (packing.bits - 1)).to(torch.uint8)
    if packing.bits == 4:
        low, high = stored.chunk(2, dim=-1)
        stored = low | high << 4
    runs = stored.unflatten(-1, (-1, RUN_INPUTS)).permute(0, 2, 3, 1, 4).flatten(1)
    header = scales[..., 0].mT.flatten(1).contiguous().view(torch.uint8)
    return torch.cat([F.pad(header, (0, packing.scale_bytes - header.shape[1])), runs], dim=1)


def nearest_integers(values: Tensor, scales: Tensor, lowest: int, highest: int) -> Tensor:
    return (values / torch.where(scales == 0, 1, scales)).round().clamp(lowest, highest)


def four_bit_scales(groups: Tensor, importance: Tensor | float = 1.0) -> Tensor:
    """Tries a few roundings of each group, fits a scale to each, and keeps the one with the least squared error.

    The last axis is a group's inputs, and `importance` weighs their errors. A group with a NaN gets that as its scale.
    """
    peak = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    best = peak * 0
    most_explained = torch.zeros_like(peak)
    for place in FOUR_BIT_PEAKS:
        integers = nearest_integers(groups, peak / place, -8, 7)
        overlap = (importance * integers * groups).sum(-1, keepdim=True)
        scale = overlap / (importance * integers.square()).sum(-1, keepdim=True).clamp(min=1e-30)
        best = torch.where(scale * overlap > most_explained, scale, best)
        most_explained = most_explained.maximum(scale * overlap)
    return best.bfloat16()


def unpack_weight(stored: Tensor, packing: Packing) -> Tensor:
    """The float32 matrix, [outputs, inputs]."""
    scales, runs = _scales_and_runs(stored, packing)
    rows = _as_floats(scales.movedim(2, 1), runs.movedim(3, 1), packing)  # tile, output, input
    return rows.flatten(0, 1)[: packing.outputs]


def unpack_rows(stored: Tensor, packing: Packing, rows: Tensor) -> Tensor:
    """Some rows of it, [*rows.shape, inputs]."""
    scales, runs = _scales_and_runs(stored, packing)
    tiles = rows // TILE_OUTPUTS
    places = rows % TILE_OUTPUTS
    return _as_floats(scales[tiles, :, places], runs[tiles, :, :, places], packing)


def _scales_and_runs(stored: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    """Views: [tiles, groups or 1, outputs], and [tiles, groups, runs, outputs, inputs]."""
    header = stored[:, : packing.scale_bytes].view(torch.float32 if packing.bits == 8 else torch.bfloat16)
    runs = stored[:, packing.scale_bytes :].unflatten(1, (packing.groups, -1, TILE_OUTPUTS, RUN_INPUTS))
    return header.unflatten(1, (-1, TILE_OUTPUTS))[:, : packing.groups], runs


def _as_floats(scales: Tensor, runs: Tensor, packing: Packing) -> Tensor:
    """From [..., groups or 1] and [..., groups, runs, inputs] to [..., inputs]."""
    integers = runs.flatten(-2)
    if packing.bits == 4:
        integers = torch.cat([integers & 15, integers >> 4], dim=-1)
    values = integers.float().sub_(2 ** (packing.bits - 1)).mul_(scales.float()[..., None])
    return values.flatten(-2)[..., : packing.inputs]
