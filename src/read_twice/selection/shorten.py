"""Selects within whole prompts, which hold their own documents: guesses each one's frame, and calls `select`."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from read_twice.selection.budget import LEAST_SLOTS, Budget
from read_twice.selection.corpus import Corpus, Encode, SplitText, encode_now
from read_twice.selection.guess import PromptParts, Spans, split_prompt
from read_twice.selection.outline import split_units
from read_twice.selection.passages import Excerpt
from read_twice.selection.select import Frame, Selector, select
from read_twice.selection.text import (
    NO_PARENT,
    SKIMMED_CHUNK,
    Token,
    Unit,
    anchored_starts,
    in_chunks,
    without_repeats,
    wording_of,
)
from read_twice.support.checks import require


class ShortPrompt(NamedTuple):
    """A prompt that fits its budget.

    Attributes:
        ids: what the model is to read.
        spans: where those come from in the prompt that was given.
        passages: those of the spans that the question picked, or None if the prompt fitted whole.
        excerpts: the same, each with its context.
        found: whether they match the question well.
    """

    ids: list[int]
    spans: Spans
    passages: list[range] | None
    excerpts: Sequence[Excerpt] = ()
    found: bool = True


class ShortBatch(NamedTuple):
    """Prompts that fit their budget, padded on the right.

    Attributes:
        ids: [prompts, longest].
        mask: [prompts, longest], true at real tokens.
        places: [prompts, width], where each of the caller's columns went. A dropped one has an earlier one's place.
        passages: for each prompt, the first and the past-the-end column of each passage; None if it fitted whole.
    """

    ids: Tensor
    mask: Tensor
    places: Tensor
    passages: list[list[tuple[int, int]] | None]


class _LongPrompt(NamedTuple):
    """`text` is the stretch that holds the documents, and begins at `offset` in the prompt."""

    parts: PromptParts
    frame: Frame
    text: SplitText
    offset: int


def shorten(
    prompts: Sequence[list[int]], selector: Selector, budget: Budget, encode: Encode = encode_now
) -> list[ShortPrompt]:
    """Prompts with the same documents share one corpus, whose keys come from `encode`."""
    short = [ShortPrompt(ids, [range(len(ids))], None) for ids in prompts]
    by_text: dict[Hashable, dict[int, _LongPrompt]] = defaultdict(dict)
    for index, ids in enumerate(prompts):
        if not budget.fits(len(ids)):
            long = _as_long_prompt(ids, selector, budget)
            by_text[tuple(long.text.ids), tuple(long.text.units), long.text.chunk_starts][index] = long
    for group in by_text.values():
        corpus = Corpus(selector.vocabulary, encode)
        corpus.add([next(iter(group.values())).text])
        selections = select([long.frame for long in group.values()], corpus, selector.scorer, budget)
        for (index, long), selection in zip(group.items(), selections, strict=True):
            passages = _moved(selection.shown, long.offset)
            excerpts = [
                Excerpt(_moved([span], long.offset)[0], _moved(above, long.offset))
                for span, above in selection.excerpts
            ]
            shown = [span for passage in passages for span in (passage, None)]
            spans = [*long.parts.before, *shown, *long.parts.after]
            short[index] = ShortPrompt(selection.ids, spans, passages, excerpts, selection.found)
    return short


def _moved(spans: Sequence[range], by: int) -> list[range]:
    return [range(span.start + by, span.stop + by) for span in spans]


def _as_long_prompt(ids: list[int], selector: Selector, budget: Budget) -> _LongPrompt:
    require(
        budget.slots >= LEAST_SLOTS,
        f"Each copy of this prompt would have only {budget.slots} slots. Lower `prompt_repeats`, or use more --slots.",
    )
    tokens, separator = selector.vocabulary.describe(ids), selector.prompt_format.separator
    parts = split_prompt(ids, tokens, selector.prompt_format, budget)

    def ids_of(spans: Sequence[range | None]) -> list[int]:
        return [token for span in spans for token in (separator if span is None else ids[span.start : span.stop])]

    queries, earlier = (
        [ids_of([span]) for span in parts.questions],
        ids_of([s for own in parts.earlier for s in (own, None)][:-1]),
    )
    frame = Frame(ids_of(parts.before), ids_of(parts.after), separator, queries, earlier=earlier)
    chunks = _chunks_of_documents(tokens, parts, budget)
    start, end = (chunks[0][0].start, chunks[-1][-1].end) if chunks else (0, 0)
    units = [
        unit.moved(-start) if unit.parent >= start else unit._replace(parent=NO_PARENT).moved(-start)
        for chunk in chunks
        for unit in chunk
    ]
    chunk_starts = frozenset(chunk[0].start - start for chunk in chunks)
    return _LongPrompt(parts, frame, SplitText(ids[start:end], tokens[start:end], units, chunk_starts), start)


def _chunks_of_documents(tokens: list[Token], parts: PromptParts, budget: Budget) -> list[list[Unit]]:
    """The units that the frame does not already show, in chunks that are alike in every turn of a chat.

    A server can then reuse their keys. So a long document opens a chunk, and a sentence that is left out because a
    reply quotes it still takes its room.
    """

    def units_of(spans: Sequence[range | None]) -> list[Unit]:
        return [unit for span in spans if span for unit in split_units(tokens, span, budget.longest_unit)]

    found, shown = units_of(parts.documents), [tokens[u.start : u.end] for u in units_of(parts.before + parts.after)]
    wanted, quoted = set(without_repeats(tokens, found, shown)), set(map(wording_of, shown))
    counted = [unit for unit in found if unit in wanted or wording_of(tokens[unit.start : unit.end]) in quoted]
    starts = {span.start for span in parts.documents if len(span) > SKIMMED_CHUNK}
    return [
        own
        for chunk in in_chunks(counted, anchored_starts(tokens, counted, starts))
        if (own := [unit for unit in chunk if unit in wanted])
    ]


@torch.no_grad()
def shorten_batch(ids: Tensor, mask: Tensor, selector: Selector, budget: Budget) -> ShortBatch:
    """`shorten` for padded rows. `ids` and the flags `mask` are [prompts, width]."""
    prompts = shorten([row[real].tolist() for row, real in zip(ids, mask, strict=True)], selector, budget)
    places, passages = [], list[list[tuple[int, int]] | None]()
    for prompt, real in zip(prompts, mask, strict=True):
        columns = real.nonzero()[:, 0].tolist()
        places.append(_places(prompt.spans, columns, len(selector.prompt_format.separator), len(real)))
        kept = prompt.passages
        passages.append(None if kept is None else [(columns[span[0]], columns[span[-1]] + 1) for span in kept])
    rows = [torch.tensor(prompt.ids, dtype=torch.long) for prompt in prompts]
    flags = [torch.ones_like(row, dtype=torch.bool) for row in rows]
    return ShortBatch(
        pad_sequence(rows, batch_first=True).to(ids.device),
        pad_sequence(flags, batch_first=True).to(ids.device),
        torch.stack(places).to(ids.device),
        passages,
    )


def _places(spans: Spans, columns: list[int], gap: int, width: int) -> Tensor:
    """[width], the place in the short prompt of each of the caller's columns. `columns` are those of real tokens."""
    places, is_kept, done = torch.zeros(width, dtype=torch.long), torch.zeros(width, dtype=torch.bool), 0
    for span in spans:
        if span is not None:
            own = columns[span.start : span.stop]
            places[own], is_kept[own] = torch.arange(done, done + len(span)), True
        done += gap if span is None else len(span)
    last_kept = (torch.arange(width) * is_kept).cummax(0).values
    return places[last_kept]
