"""Perplexity on tokens that complete a rare bigram seen earlier in the text, against all other tokens."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from accelerate import PartialState
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.documents.answers import require_room
from read_twice.studies.measures import identity, token_losses
from read_twice.studies.plots import panels
from read_twice.studies.runner import Row, Runner, digest, evenly_spaced
from read_twice.support.files import write_text
from read_twice.support.statistics import Estimate, pooled_mean, table
from read_twice.text.encoding import TextGuard
from read_twice.text.records import Sources
from read_twice.training.corpus import blocks, texts

Bigram = tuple[int, int]
SLICES = {
    "distance": ("Recall", "tokens back"),
    "frequency": ("Recall", "times in training"),
    "other": ("Other", "times in training"),
}


def measure_perplexity(
    folder: Path,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    data: Sources,
    train_data: Sources,
    length: int,
    rare: int,
    limit: int | None = None,
) -> str | None:
    """Scores what `folder` does not hold yet. The main process returns the report.

    Args:
        folder: a new folder, or one to resume.
        model: any causal language model.
        tokenizer: the model's tokenizer.
        data: the text to score.
        train_data: the text in which bigrams are counted.
        length: tokens in a sequence. Its second half is scored.
        rare: a bigram is rare if it was counted fewer times than this.
        limit: evenly spaced sequences.
    """

    def score(batch: list[list[int]]) -> list[Row]:
        return [{"losses": token_losses(model, ids, length // 2)} for ids in batch]

    require_room(model, length, "Lower --length.")
    text = blocks(texts(data.records(["text"]), "text"), tokenizer, length, flag="--length")
    sequences = [text[index]["input_ids"].tolist() for index in evenly_spaced(range(len(text)), limit)]
    is_main = PartialState().is_main_process
    counts = count_bigrams(sequences, texts(train_data.records(["text"]), "text"), tokenizer) if is_main else {}
    runner = Runner(folder, identity(model, tokenizer) | {"length": length})
    rows = runner.collect("sequences", {f"{number} {digest(ids)}": ids for number, ids in enumerate(sequences)}, score)
    if not is_main:
        return None
    return write_report(folder, slices(sequences, [row["losses"] for row in rows], counts, rare))


def _keys(ids: Sequence[int]) -> np.ndarray:
    tokens = np.asarray(ids, dtype=np.int64)
    return tokens[:-1] << 32 | tokens[1:]


def count_bigrams(
    sequences: Sequence[list[int]], documents: Iterable[str], tokenizer: PreTrainedTokenizerBase
) -> dict[Bigram, int]:
    """How often the documents hold each bigram of the sequences. Memory does not grow with the documents."""
    wanted = np.unique(np.concatenate([_keys(ids) for ids in sequences]))
    counts = np.zeros(len(wanted), dtype=np.int64)
    for pieces in TextGuard(tokenizer).each(documents):
        ids: list[int] = []
        for piece in pieces:
            ids = ids[-1:] + piece
            keys = _keys(ids)
            places = np.searchsorted(wanted, keys).clip(max=len(wanted) - 1)
            np.add.at(counts, places[wanted[places] == keys], 1)
    return {divmod(key, 2**32): count for key, count in zip(wanted.tolist(), counts.tolist(), strict=True)}


def _bin(value: int, base: int) -> int:
    """The largest power of `base` that is at most `value`, or 0."""
    return max((base**power for power in range(value.bit_length()) if base**power <= value), default=0)


def slices(
    sequences: Sequence[list[int]], losses: Sequence[list[float]], counts: dict[Bigram, int], rare: int
) -> dict[tuple[str, int | None], tuple[int, Estimate]]:
    """The tokens and the perplexity of each bin, and with None of the whole slice. `losses` end with their sequence."""
    found: defaultdict[tuple[str, int | None], defaultdict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number, (ids, scored) in enumerate(zip(sequences, losses, strict=True)):
        last_seen = dict[Bigram, int]()
        first_scored = len(ids) - len(scored)
        for place, bigram in enumerate(itertools.pairwise(ids), 1):
            if place >= first_scored:
                bins: list[tuple[str, int | None]] = [("other", None), ("other", _bin(counts[bigram], 10))]
                if bigram in last_seen and counts[bigram] < rare:
                    distance = _bin(place - last_seen[bigram], 4)
                    bins = [("distance", None), ("distance", distance), ("frequency", _bin(counts[bigram], 10))]
                for name in bins:
                    found[name][number].append(scored[place - first_scored])
            last_seen[bigram] = place
    return {
        name: (sum(map(len, groups.values())), Estimate(*(math.exp(min(x, 700)) for x in pooled_mean(groups.values()))))
        for name, groups in found.items()
    }


def write_report(folder: Path, found: dict[tuple[str, int | None], tuple[int, Estimate]]) -> str:
    lines = []
    with panels(folder / "report.png", 1, len(SLICES)) as plots:
        for axes, (kind, (title, unit)) in zip(plots, SLICES.items(), strict=True):
            starts = sorted(start for name, start in found if name == kind and start is not None)
            base = 4 if kind == "distance" else 10
            labels = {start: f"{start:,} to {start * base - 1:,}" if start else "0" for start in starts}
            for start in (None, *starts):
                if (kind, start) in found:
                    count, estimate = found[kind, start]
                    where = "all" if start is None else f"{labels[start]} {unit}"
                    lines.append((title, where, f"{count:,}", estimate.plain(2)))
            axes.plot([f"{start:,}" for start in starts], [found[kind, start][1].value for start in starts], "o-")
            axes.set(title=f"{title} tokens", xlabel=f"{unit}, at least", ylabel="perplexity", yscale="log")
    report = table(["Tokens", "Bigram", "Count", "Perplexity"], lines)
    write_text(folder / "report.md", report)
    return report
