"""The two losses that fit a branch: on its output, and on where it looks.

They score a few queries against every key, which is cheaper than the recurrent form and shows each query's weights.
Letters: g group, r head in its group, t query, s key, d width.
"""

import random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.conversion.distill.probe import ProbedAttention
from read_twice.core.attention import rotate
from read_twice.core.layout import Layout
from read_twice.modeling_jrt.distilled import SHARPNESS, HybridAttention, LinearBranch, Written


class Sample(NamedTuple):
    """One layer's view of one example: keys for all tokens, and queries for those at `places`."""

    x: Tensor  # [1, tokens, hidden]
    k: Tensor  # [1, tokens, groups, width], before rotation
    v: Tensor  # like k
    places: Tensor  # [queries]
    q: Tensor  # [1, queries, heads, width], before rotation
    full: Tensor  # like q: the teacher's attention output
    windowed: Tensor  # like q: the window's
    sink_share: Tensor  # [1, queries, heads]

    @classmethod
    def of(cls, seen: ProbedAttention, places: Tensor) -> "Sample":
        x, q, k, v = seen.heads
        every_place = torch.arange(x.shape[1], device=places.device)
        return cls(x, k, v, every_place, q, seen.full, seen.windowed, seen.sink_share)._only(places)

    def with_queries(self, count: int, rng: random.Random) -> "Sample":
        """The sample with at most `count` of its queries, drawn at random."""
        return self._only(rng.sample(range(len(self.places)), min(len(self.places), count)))

    def _only(self, chosen: Tensor | list[int]) -> "Sample":
        return self._replace(
            places=self.places[chosen],
            q=self.q[:, chosen],
            full=self.full[:, chosen],
            windowed=self.windowed[:, chosen],
            sink_share=self.sink_share[:, chosen],
        )

    def cast(self, dtype: torch.dtype) -> "Sample":
        return Sample(*(part.to(dtype) if part.is_floating_point() else part for part in self))

    @property
    def distance(self) -> Tensor:
        """[t, s], how far each key lies behind each query."""
        return self.places[:, None] - torch.arange(self.x.shape[1], device=self.places.device)


def fit_losses(mixer: HybridAttention, sample: Sample) -> tuple[Tensor, Tensor]:
    """The loss on the output, and that on the pattern of attention."""
    branch = mixer.branch
    assert branch is not None
    written = branch.decoder(sample.x, sample.k, sample.v)
    weights = _branch_weights(branch, written, sample)
    output = _branch_output(branch, written, weights, sample)
    return _output_loss(mixer, output, sample), _pattern_loss(mixer, weights, sample)


def _scores(q: Tensor, k: Tensor) -> Tensor:
    """[g, r, t, s]."""
    grouped = q[0].unflatten(1, (k.shape[2], -1))
    return torch.einsum("tgrd,sgd->grts", grouped * k.shape[-1] ** -0.5, k[0])


def _taylor_kernel(z: Tensor) -> Tensor:
    """Twice 1 + z + z^2 / 2. The factor cancels in the weights."""
    return (z + 1).square() + 1


def _branch_weights(branch: LinearBranch, written: Written, sample: Sample) -> Tensor:
    """[g, r, t, s], the attention that the branch's recurrence amounts to."""
    kernel = _taylor_kernel(_scores(branch.query(sample.q), written.keys)) * (sample.distance >= 0)
    return kernel / kernel.sum(-1, keepdim=True)


def _branch_output(branch: LinearBranch, written: Written, weights: Tensor, sample: Sample) -> Tensor:
    """The layer's output at the sample's queries, before its projection."""
    found = torch.einsum("grts,sgd->tgrd", weights, written.values[0]).flatten(1, 2)[None]
    plain = _taylor_kernel(SHARPNESS * written.strength)
    mean = ((plain * written.values).cumsum(1) / plain.cumsum(1))[:, sample.places]
    return branch.mix(sample.x[:, sample.places], sample.windowed, sample.sink_share, found, mean, sample.places[None])


def _output_loss(mixer: HybridAttention, output: Tensor, sample: Sample) -> Tensor:
    """The share of the window's squared error, after the output projection, that the branch leaves."""

    def squared_error(attention: Tensor) -> Tensor:
        return F.linear((attention - sample.full).flatten(2), mixer.o_proj.weight).square().sum()

    return squared_error(output) / (squared_error(sample.windowed).detach() + 1e-9)


def _pattern_loss(mixer: HybridAttention, weights: Tensor, sample: Sample) -> Tensor:
    """The cross-entropy of the branch's weights on the teacher's distant targets."""
    targets = _distant_targets(mixer, sample)
    return -(targets * (weights + 1e-9).log()).sum() / (targets.sum() + 1e-9)


@torch.no_grad()
def _distant_targets(mixer: HybridAttention, sample: Sample) -> Tensor:
    """[g, r, t, s], the teacher's attention to tokens that the window has lost. It is squared, to stress its peaks."""
    places, distance = sample.places, sample.distance
    cos, sin = mixer.rotary.table(Layout(1, sample.x.shape[1], places.new_zeros(1)), places.device)
    logits = _scores(rotate(sample.q, (cos[:, places], sin[:, places])), rotate(sample.k, (cos, sin)))
    is_behind_the_window = distance >= mixer.window
    is_sink = places[:, None] - distance < mixer.sinks
    return logits.masked_fill_(distance < 0, -torch.inf).softmax(-1).square_().mul_(is_behind_the_window & ~is_sink)
