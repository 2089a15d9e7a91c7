"""A model's memory of a text, as a table, heat maps and a page. `layers` numbers the rows, by default from 0."""

import html
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.modeling_gated_ssm.memory import forget_gates, memory_lengths
from read_twice.modeling_gated_ssm.scaling import find_gates
from read_twice.support.files import staged, write_text
from read_twice.text.detokenizer import Detokenizer
from read_twice.text.encoding import TextGuard

SHADES = ".:-=+*#@"  # one for each power of four, from under 4 tokens to 16,384 and more
CHARACTERS_PER_TOKEN = 32  # more than any real text needs
PAGE = """<!doctype html>
<meta charset="utf-8">
<title>What is left at the end</title>
<style>pre {{ white-space: pre-wrap; line-height: 1.5 }}</style>
<p>The darker a token, the more of it the forget gates have left after the last one: the mean over all heads of layers
{layers}. Point at a token for its share. Attention, and what a gated delta layer overwrites, are left out.</p>
<pre>
{tokens}</pre>
"""


def show_memory(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    max_tokens: int,
    plot: Path | None = None,
    page: Path | None = None,
    page_layers: Sequence[int] | None = None,
) -> None:
    """Prints each head's memory length on the text's first `max_tokens` tokens, and draws them in the file `plot`."""
    start = text.strip()[: CHARACTERS_PER_TOKEN * max_tokens]
    guard = TextGuard(tokenizer)
    ids = (guard.start_tokens + guard.plain(start))[:max_tokens]
    layers = find_gates(model).layers
    find_gates(model).select(page_layers, None)  # refuses a layer without gates
    lengths = memory_lengths(model, torch.tensor([ids]))
    print(f"Tokens over which each head's state fades to 1/e, on {len(ids)} tokens of text:\n")
    print(f"{table(lengths, layers)}\n\n{heat_map(lengths, layers)}")
    if plot:
        draw_heat_map(lengths, plot, layers)
        print(f"\nWrote {plot}")
    if page:
        write_text(page, coloured_text(model, tokenizer, ids, page_layers))
        print(f"\nWrote {page}")


def left_at_the_end(gates: Tensor) -> Tensor:
    """From one row's gates, [length, layers, heads], each token's share: the product of the gates after it."""
    later = torch.cat([gates[1:], torch.ones_like(gates[:1])])
    return later.flip(0).cumprod(0).flip(0)


def coloured_text(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, ids: list[int], layers: Sequence[int] | None = None
) -> str:
    """A web page of the tokens, each shaded by how much of it is left in these layers, by default all."""
    gates = find_gates(model)
    is_chosen = gates.select(layers, None)[:, 0]
    shares = left_at_the_end(forget_gates(model, torch.tensor([ids]))[0, :, is_chosen]).mean((1, 2))
    detokenizer = Detokenizer(tokenizer)
    spans = []
    for place, (token, share) in enumerate(zip(ids, shares.tolist(), strict=True)):
        written = len(detokenizer.text)
        detokenizer.add([token], is_last=place == len(ids) - 1)
        if piece := html.escape(detokenizer.text[written:]):
            spans.append(f'<span style="background: rgb(255 140 0 / {share:.3f})" title="{share:.3g}">{piece}</span>')
    named = ", ".join(str(layer) for layer, flag in zip(gates.layers, is_chosen, strict=True) if flag)
    return PAGE.format(layers=named, tokens="".join(spans))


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
