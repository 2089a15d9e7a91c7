"""Skims a text with a few attention heads of a converted model's early layers.

Chunks and questions are each read alone, after the template's opening, so one skim serves any question. Raw attention
between them would mostly show each head's habits. So a head's mean query and mean key are taken away, and what is left
is compared by cosine.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from read_twice.configuration.jrt import JRTConfig
from read_twice.configuration.selection import PromptFormat
from read_twice.modeling_jrt.rotary import rotary_rates, rotate
from read_twice.selection.corpus import Chunk, Corpus, Encoder, SplitText
from read_twice.selection.scorers import BM25, FUNCTION_WEIGHT, Fused, Queries, Scorer, progress_bar
from read_twice.selection.select import Selector
from read_twice.selection.text import TABLE_COLUMNS, Token, Vocabulary, in_chunks
from read_twice.selection.words import FUNCTION_WORDS, spelled_words

QUERY_DISTANCES = range(16, 512)  # a query's rotation is averaged over these, which silences its fast components
CPU_BATCH, ACCELERATOR_BATCH = 320, 8192  # tokens
MATCH_SHARPNESS = 20.0  # from a cosine to a logit
CONTEXT_REACH = 3  # units on each side whose matches count for one, as a name does for a later "she"
BM25_WEIGHT = 0.5  # beside 1 for the heads


def _in_batches(rows: Sequence[list[int]], extra: int, limit: int) -> Iterator[list[list[int]]]:
    """Neighbouring rows, as many as make `limit` tokens once each is padded and has `extra` more."""
    batch: list[list[int]] = []
    for row in rows:
        if batch and (len(batch) + 1) * (extra + max(map(len, (*batch, row)))) > limit:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


@torch.no_grad()
def skim_rows(
    backbone: PreTrainedModel, opening: list[int], rows: Sequence[list[int]], depth: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Reads each row alone after `opening`, through the first `depth` layers.

    Yields its queries, [tokens, depth, heads, width], and its keys, [tokens, depth, groups, width], before rotation.
    """
    device = torch.device("cpu") if backbone.device.type == "meta" else backbone.device  # offloaded
    for batch in _in_batches(rows, len(opening), CPU_BATCH if device.type == "cpu" else ACCELERATOR_BATCH):
        # Attention is causal, so padding at the end needs no mask.
        ids = pad_sequence([torch.tensor(opening + row) for row in batch], batch_first=True)
        queries, keys = backbone.early_heads(ids.to(device), depth)
        for index, row in enumerate(batch):
            own = slice(len(opening), len(opening) + len(row))
            yield queries[index, own].float(), keys[index, own].float()


def unit_queries(config: JRTConfig, queries: Tensor, mean: Tensor) -> Tensor:
    """[tokens, heads, width], centred, turned as if the keys lay some way back, and of length 1."""
    angles = torch.tensor(QUERY_DISTANCES)[:, None] * torch.tensor(rotary_rates(config))
    cos, sin = angles.cos().mean(0).to(queries), angles.sin().mean(0).to(queries)
    return F.normalize(rotate(queries - mean.to(queries), (torch.cat([cos, cos]), torch.cat([-sin, sin]))), dim=-1)


def unit_keys(keys: Tensor, mean: Tensor) -> Tensor:
    return F.normalize(keys - mean.to(keys), dim=-1)


class Skimmer(nn.Module):
    """Holds what conversion measured. It has no parameters, and `forward` of the model never calls it.

    Attributes:
        heads: the chosen query heads, as (layer, head).
        groups: their key heads, as (layer, group), without repeats.
        query_mean: [heads, width].
        key_mean: [groups, width].
        token_table: [known tokens, the first fields of `Token`].
    """

    query_mean: Tensor
    key_mean: Tensor
    token_table: Tensor

    def __init__(self, config: JRTConfig) -> None:
        super().__init__()
        assert config.selection_heads is not None
        assert config.prompt_format is not None
        layer = config.for_layer(0)
        per_group = config.num_attention_heads // layer.key_value_heads
        self.prompt_format = PromptFormat(**config.prompt_format)
        self.heads = [(index, head) for index, head in config.selection_heads]
        self.groups = sorted({(index, head // per_group) for index, head in self.heads})
        self.group_of_head = [self.groups.index((index, head // per_group)) for index, head in self.heads]
        self.depth = 1 + max(index for index, _ in self.heads)
        self.register_buffer("query_mean", torch.zeros(len(self.heads), layer.head_dim))
        self.register_buffer("key_mean", torch.zeros(len(self.groups), layer.head_dim))
        shape = self.prompt_format.known_tokens, TABLE_COLUMNS
        self.register_buffer("token_table", torch.zeros(shape, dtype=torch.int32))

    def selector(self, backbone: PreTrainedModel) -> Selector:
        """The heads find other words for the same thing, and BM25 tells rare names and numbers apart."""
        scorer = Fused((SkimmingHeads(self, backbone), 1.0), (BM25(), BM25_WEIGHT))
        return Selector(backbone.config.slots, Vocabulary.from_table(self.token_table), self.prompt_format, scorer)


class SkimmingHeads(Scorer):
    """A unit scores where its tokens match the query's, and few other units' do."""

    name = "heads"

    def __init__(self, skimmer: Skimmer, backbone: PreTrainedModel) -> None:
        self.skimmer, self.backbone = skimmer, backbone

    @property
    def encoders(self) -> list[Encoder]:
        return [self]

    def identity(self) -> str:
        """The keys also depend on the model's weights, which a file's header covers."""
        return hashlib.sha256(self.skimmer.key_mean.float().cpu().numpy().tobytes()).hexdigest()[:32]

    def has_identity(self, saved: Any) -> bool:
        return saved == self.identity()

    def chunks(self, text: SplitText) -> list[Chunk]:
        return [Chunk(text.ids_of(run)) for run in in_chunks(text.units, text.chunk_starts)]

    def rows(self, chunk: Chunk) -> int:
        return chunk.size

    def encode(self, chunks: Sequence[Chunk]) -> Iterator[Tensor]:
        """For each chunk, [tokens, groups * width], in float16."""
        rows = [chunk.ids for chunk in chunks]
        layers, groups = zip(*self.skimmer.groups, strict=True)
        with progress_bar("Skimming", chunks) as progress:
            for _, keys in self._skim(rows):
                progress.update(len(keys))
                yield unit_keys(keys[:, layers, groups], self.skimmer.key_mean).flatten(1).to("cpu", torch.float16)

    def score(self, queries: Queries, corpus: Corpus) -> Tensor:
        vectors = torch.cat([self._vectors(query) for query in queries])  # [query tokens, groups * width]
        owners, done = torch.repeat_interleave(corpus.unit_sizes), 0
        matches = vectors.new_full((len(corpus.units), len(vectors)), -torch.inf)
        for keys in corpus.keys(self):
            note_best_matches(matches, keys.float() @ vectors.T, owners[done : done + len(keys)])
            done += len(keys)
        found = (corpus.with_context(evidence(own)) for own in matches.split(list(map(len, queries)), dim=1))
        weights = (_weights(corpus.vocabulary.describe(query)) for query in queries)
        return torch.stack([_with_neighbours(own * weight) for own, weight in zip(found, weights, strict=True)])

    def _vectors(self, query: list[int]) -> Tensor:
        """[tokens, groups * width] on the CPU. Its product with a key is the mean of the heads' cosines."""
        skimmer, ((found, _),) = self.skimmer, self._skim([query])
        layers, heads = zip(*skimmer.heads, strict=True)
        units = unit_queries(self.backbone.config, found[:, layers, heads], skimmer.query_mean).cpu()
        by_group = units.new_zeros(len(query), *skimmer.key_mean.shape)  # [tokens, groups, width]
        return by_group.index_add_(1, torch.tensor(skimmer.group_of_head), units).flatten(1) / len(skimmer.heads)

    def _skim(self, rows: Sequence[list[int]]) -> Iterator[tuple[Tensor, Tensor]]:
        return skim_rows(self.backbone, self.skimmer.prompt_format.opening, rows, self.skimmer.depth)


def note_best_matches(matches: Tensor, cosines: Tensor, owners: Tensor) -> Tensor:
    """Raises `matches`, [units, query tokens], to `cosines`, [tokens, query tokens]. `owners` are the tokens' units."""
    return matches.scatter_reduce_(0, owners[:, None].expand_as(cosines), cosines, "amax")


def evidence(matches: Tensor) -> Tensor:
    """[units, query tokens]: large where a token matches this unit and few others."""
    return torch.log1p(len(matches) * (MATCH_SHARPNESS * matches).softmax(0))


def _weights(query: Sequence[Token]) -> Tensor:
    """[query tokens], as BM25 weighs their words beyond their rarity."""
    weights = torch.ones(len(query), device="cpu")
    for word in spelled_words(query):
        weights[word.start : word.end] = FUNCTION_WEIGHT if word.hash in FUNCTION_WORDS else 1
    return weights


def _with_neighbours(own: Tensor) -> Tensor:
    """[units], the sum of each one's evidence and the best nearby."""
    nearby = F.max_pool1d(own.T[None], 2 * CONTEXT_REACH + 1, stride=1, padding=CONTEXT_REACH)[0]
    return (own.T + nearby).sum(0) / 2
