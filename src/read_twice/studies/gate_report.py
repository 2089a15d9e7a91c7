"""Memory lengths on a text, as a table and as heat maps. `layers` numbers the rows, by default from 0."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.modeling_gated_ssm.memory import memory_lengths
from read_twice.modeling_gated_ssm.scaling import find_gates
from read_twice.support.files import staged
from read_twice.text.encoding import TextGuard

SHADES = ".:-=+*#@"  # one for each power of four, from under 4 tokens to 16,384 and more
CHARACTERS_PER_TOKEN = 32  # more than any real text needs


def show_memory(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, max_tokens: int, plot: Path | None = None
) -> None:
    """Prints each head's memory length on the text's first `max_tokens` tokens, and draws them in the file `plot`."""
    start = text.strip()[: CHARACTERS_PER_TOKEN * max_tokens]
    guard = TextGuard(tokenizer)
    ids = (guard.start_tokens + guard.plain(start))[:max_tokens]
    layers = find_gates(model).layers
    lengths = memory_lengths(model, torch.tensor([ids]))
    print(f"Tokens over which each head's state fades to 1/e, on {len(ids)} tokens of text:\n")
    print(f"{table(lengths, layers)}\n\n{heat_map(lengths, layers)}")
    if plot:
        draw_heat_map(lengths, plot, layers)
        print(f"\nWrote {plot}")


def table(lengths: Tensor, layers: Sequence[int] | None = None) -> str:
    """Lengths [layers, heads] as a line for each layer, which ends in its median."""
    lines = ["layer" + "".join(f"{f'h{head}':>9}" for head in range(lengths.shape[1])) + "   median"]
    for layer, row in zip(layers or range(len(lengths)), lengths, strict=True):
        values = [*row.tolist(), float(row.quantile(0.5))]
        lines.append(f"{layer:>5}" + "".join(f"{value:>9.1f}" if value < 1e5 else f"{value:>9.1e}" for value in values))
    return "\n".join(lines)


def heat_map(lengths: Tensor, layers: Sequence[int] | None = None) -> str:
    """Lengths [layers, heads] as shaded characters, under their legend."""
    legend = "  ".join(f"{shade} {4**power if power else 0}+" for power, shade in enumerate(SHADES))
    lines = [f"Heat map, a head to a column: {legend}"]
    rows = lengths.clamp(1, 4 ** (len(SHADES) - 1)).tolist()
    for layer, row in zip(layers or range(len(rows)), rows, strict=True):
        lines.append(f"{layer:>5} " + "".join(2 * SHADES[int(math.log2(value) / 2)] for value in row))
    return "\n".join(lines)


def draw_heat_map(lengths: Tensor, path: Path, layers: Sequence[int] | None = None) -> None:
    """Saves lengths [layers, heads] as a picture, in the format that the path's suffix names. Needs matplotlib."""
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    layers = list(layers or range(len(lengths)))
    rows = torch.full((layers[-1] + 1, lengths.shape[1]), math.nan)  # a layer without gates stays blank
    rows[layers] = lengths.clamp(1e-3, 1e9)
    image = axes.imshow(rows.numpy(), norm=LogNorm(), aspect="auto")
    axes.set(xlabel="head", ylabel="layer", title="Effective memory length")
    axes.locator_params(integer=True)
    figure.colorbar(image, label="tokens")
    with staged(path) as draft:
        figure.savefig(draft, dpi=150)
