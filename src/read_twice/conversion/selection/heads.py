"""Chooses the heads that skim: one at a time, whichever best ranks the answers to invented questions."""

import bisect
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.utils.logging import tqdm

from read_twice.chat.encoding import TextGuard
from read_twice.conversion.selection.probes import invent_probes
from read_twice.modeling_jrt.model import JRTModel
from read_twice.modeling_jrt.skimmer import evidence, note_best_matches, skim_rows, unit_keys, unit_queries
from read_twice.selection.text import LONGEST_UNIT, Vocabulary, in_chunks, split_sentences

DOCUMENTS, QUESTIONS = 4, 48
HEADS, SHORTLIST = 8, 24
KEY_BYTES = 900  # a token, which leaves `Reader` room for the rest within 1 kB


class Choice(NamedTuple):
    heads: list[list[int]]  # [layer, head]
    query_mean: Tensor  # [layers, heads, width], of every head that was tried
    key_mean: Tensor  # [layers, groups, width]


class _Trial(NamedTuple):
    """One document and its questions. Heads are numbered through the layers."""

    sentence_of: Tensor  # [tokens], the sentence of each
    keys: Tensor  # [tokens, layers * groups, width]
    queries: Tensor  # [question tokens, layers * heads, width]
    owners: Tensor  # [question tokens, questions], 1 where a token is of that question
    answers: Tensor  # [questions], the right sentence of each


def skimming_depth(layers: int) -> int:
    """How many layers may skim. Deeper heads gained little, and a skim's time is proportional to this."""
    return min(layers, max(2, round(layers / 3)))


@torch.no_grad()
def choose_heads(
    backbone: JRTModel, tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary, opening: list[int]
) -> Choice:
    """Tries every head of `backbone`, which holds only the layers that may skim."""
    config = backbone.config
    seeds = tqdm(range(DOCUMENTS), desc="Reading invented documents", leave=False)
    trials = [_read_trial(backbone, tokenizer, vocabulary, opening, seed) for seed in seeds]
    query_mean = torch.cat([trial.queries for trial in trials]).mean(0)
    key_mean = torch.cat([trial.keys for trial in trials]).mean(0)
    trials = [
        trial._replace(keys=unit_keys(trial.keys, key_mean), queries=unit_queries(config, trial.queries, query_mean))
        for trial in trials
    ]
    chosen = _greedily(trials, per_group=len(query_mean) // len(key_mean), width=key_mean.shape[1])
    heads = [list(divmod(head, config.num_attention_heads)) for head in chosen]
    return Choice(heads, *(mean.unflatten(0, (config.num_hidden_layers, -1)) for mean in (query_mean, key_mean)))


def _read_trial(
    backbone: JRTModel, tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary, opening: list[int], seed: int
) -> _Trial:
    encode = TextGuard(tokenizer).plain
    document, probes = invent_probes(seed, QUESTIONS)
    ids, depth = encode(document), backbone.config.num_hidden_layers
    sentences = split_sentences(vocabulary.describe(ids), range(len(ids)), LONGEST_UNIT)
    chunks = [ids[chunk[0].start : chunk[-1].end] for chunk in in_chunks(sentences)]
    keys = torch.cat([found for _, found in skim_rows(backbone, opening, chunks, depth)])
    asked = [found for found, _ in skim_rows(backbone, opening, [encode(p.question) for p in probes], depth)]
    owners = torch.block_diag(*(queries.new_ones(len(queries), 1) for queries in asked))
    ends = [sentence.end for sentence in sentences]
    answers = [bisect.bisect_left(ends, len(encode(document[: probe.place]))) for probe in probes]
    sentence_of = torch.repeat_interleave(torch.tensor([sentence.size for sentence in sentences])).to(keys.device)
    return _Trial(
        sentence_of, keys.flatten(1, 2), torch.cat(asked).flatten(1, 2), owners, torch.tensor(answers).to(keys.device)
    )


def _greedily(trials: list[_Trial], per_group: int, width: int) -> list[int]:
    def cosines(head: int) -> list[Tensor]:  # for each trial, [tokens, question tokens]
        return [trial.keys[:, head // per_group] @ trial.queries[:, head].T for trial in trials]

    def with_head(head: int) -> list[Tensor]:
        return [total + own for total, own in zip(totals, cosines(head), strict=True)]

    def fits(head: int) -> bool:
        groups = {other // per_group for other in (*chosen, head)}
        return head not in chosen and (len(groups) == 1 or len(groups) * width * 2 <= KEY_BYTES)

    every_head = tqdm(range(trials[0].queries.shape[1]), desc="Trying each head", leave=False)
    alone = {head: _mean_reciprocal_rank(trials, cosines(head), 1) for head in every_head}
    shortlist = sorted(alone, key=alone.__getitem__, reverse=True)[:SHORTLIST]
    chosen, totals = shortlist[:1], cosines(shortlist[0])
    while len(chosen) < HEADS and (allowed := list(filter(fits, shortlist))):
        best = max(allowed, key=lambda head: _mean_reciprocal_rank(trials, with_head(head), len(chosen) + 1))
        chosen, totals = [*chosen, best], with_head(best)
    return chosen


def _mean_reciprocal_rank(trials: list[_Trial], totals: list[Tensor], heads: int) -> float:
    """Of the right sentences, given each trial's cosines summed over that many heads."""
    ranks = []
    for trial, total in zip(trials, totals, strict=True):
        none_yet = total.new_full((int(trial.sentence_of[-1]) + 1, total.shape[1]), -torch.inf)
        scores = (
            evidence(note_best_matches(none_yet, total, trial.sentence_of) / heads) @ trial.owners
        )  # [sentences, questions]
        ranks.append((scores >= scores.gather(0, trial.answers[None])).sum(0))
    return float((1 / torch.cat(ranks)).mean())
