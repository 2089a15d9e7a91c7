"""Fits each linear branch to what its layer's window misses of the teacher's attention.

They score a few queries against every key, which is cheaper than the recurrent form and shows each query's weights.
Letters: g group, r head in its group, t query, s key, d width.
"""

import itertools
import random
from collections import deque
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from accelerate.utils import broadcast
from torch import Tensor
from torch.nn import functional as F

from read_twice.conversion.distill.budget import Meter, average_gradients, parameter_groups
from read_twice.conversion.distill.examples import Examples
from read_twice.conversion.distill.probe import ProbedAttention, probe
from read_twice.modeling_jrt.distilled import SHARPNESS, HybridAttention, LinearBranch, Written
from read_twice.modeling_jrt.model import JRTForCausalLM
from read_twice.runtime.attention import rotate
from read_twice.runtime.layout import Layout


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
        x, q, k, v, _ = seen.heads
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
    places = sample.places
    distance = sample.distance
    cos, sin = mixer.rotary.table(Layout(1, sample.x.shape[1], places.new_zeros(1)), places.device)
    logits = _scores(rotate(sample.q, (cos[:, places], sin[:, places])), rotate(sample.k, (cos, sin)))
    is_behind_the_window = distance >= mixer.window
    is_sink = places[:, None] - distance < mixer.sinks
    return logits.masked_fill_(distance < 0, -torch.inf).softmax(-1).square_().mul_(is_behind_the_window & ~is_sink)


LEARNING_RATE = 3e-3
PATTERN_WEIGHT = 0.3  # of the loss on where the branch looks, beside that on its output
KEPT_QUERIES, STEP_QUERIES = 288, 96  # of each example
REPLAY_BYTES = 3 * 2**30
FIRST_EXAMPLES = 3  # from which the feature maps start
ENCODER_OFFSET = -2.0  # lowers the encoder's strength at first, because it has had no target


def fit_branches(model: JRTForCausalLM, examples: Examples, meter: Meter, seed: int) -> None:
    """A teacher pass costs more than many steps of a branch, so recent examples are kept and used again."""
    mixers = {index: block.mixer for index, block in enumerate(model.model.layers) if block.mixer.branch is not None}
    optimizers = {
        index: torch.optim.Adam(parameter_groups(mixer.branch.requires_grad_(True), LEARNING_RATE, 5))
        for index, mixer in mixers.items()
    }
    name = f"transfer {seed} {PartialState().process_index}"
    rng = random.Random(name)
    replay = deque[dict[int, Sample]]()
    for step in itertools.count(1):
        ids = (examples.recall if step % 2 else examples.text)(f"{name} {step}").input_ids
        replay.append(_record(model, ids, mixers, rng))
        size = sum(part.nbytes for sample in replay[-1].values() for part in sample)
        if len(replay) > max(FIRST_EXAMPLES, REPLAY_BYTES // size):
            replay.popleft()
        errors = []
        for index, mixer in mixers.items() if step >= FIRST_EXAMPLES else ():
            if step == FIRST_EXAMPLES:
                _start_from_teacher(mixer.branch, [samples[index].cast(torch.float32) for samples in replay])
            optimizer = optimizers[index]
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * meter.rate
            for _ in range(2 + mixer.branch.feature_dim // 4):
                sample = rng.choice(replay)[index].cast(torch.float32).with_queries(STEP_QUERIES, rng)
                error, pattern = fit_losses(mixer, sample)
                (error + PATTERN_WEIGHT * pattern).backward()
                average_gradients(mixer.branch.parameters())
                optimizer.step()
                optimizer.zero_grad()
                errors.append(error.item())
        meter.add(len(ids), sum(errors) / len(errors) if errors else 1.0)
        if meter.progress == 1 and step >= FIRST_EXAMPLES:
            break
    for mixer in mixers.values():
        mixer.branch.encoder.load_state_dict(mixer.branch.decoder.state_dict())
        mixer.branch.encoder.strength.bias.detach().add_(ENCODER_OFFSET)


@torch.no_grad()
def _record(model: JRTForCausalLM, ids: Tensor, mixers: dict[int, Any], rng: random.Random) -> dict[int, Sample]:
    samples = {}

    def keep(index: int, seen: ProbedAttention) -> Tensor:
        if index in mixers:
            beyond = range(min(mixers[index].branch.covered, len(ids) - 1), len(ids))
            places = torch.tensor(rng.sample(beyond, min(len(beyond), KEPT_QUERIES)), device=model.device)
            samples[index] = Sample.of(seen, places).cast(torch.bfloat16)
        return seen.full

    probe(model, ids, keep)
    return samples


def _roots(x: Tensor) -> tuple[Tensor, Tensor]:
    """The square root of the rows' covariance, and its inverse."""
    covariance = torch.cov(x.T, correction=0).cpu()  # MPS has no `eigh`, and the matrix is small
    values, vectors = (part.to(x.device) for part in torch.linalg.eigh(covariance))
    values = values.clamp(min=1e-4 * float(values[-1]) + 1e-12).sqrt()
    return vectors * values @ vectors.T, vectors / values @ vectors.T


@torch.no_grad()
def _start_from_teacher(branch: LinearBranch, samples: list[Sample]) -> None:
    """Keeps the directions that move the teacher's scores most, centred and whitened so that strangers score near 0."""
    queries, keys = (torch.cat([getattr(sample, name)[0] for sample in samples]) for name in ("q", "k"))
    size = min(branch.feature_dim, keys.shape[-1])
    for group, k in enumerate(keys.unbind(1)):
        heads = slice(group * branch.per_group, (group + 1) * branch.per_group)
        centres = queries[:, heads].mean(0)
        q_root, q_inverse = _roots((queries[:, heads] - centres).flatten(0, 1))
        k_root, k_inverse = _roots(k)
        left, _, right = torch.linalg.svd(q_root @ k_root)
        for part, index, weight, centre in (
            (branch.queries, heads, q_inverse @ left, centres),
            (branch.decoder.keys, group, k_inverse @ right.T, k.mean(0)),
        ):
            part.weight[index, :, :size], part.bias[index, :size] = weight[:, :size], -centre @ weight[:, :size]
    for module in (branch.gates, branch.evidence, branch.decoder.strength):
        module.weight.zero_()
    for parameter in branch.parameters():
        broadcast(parameter.detach())
