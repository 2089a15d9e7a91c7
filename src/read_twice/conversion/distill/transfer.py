"""Fits each linear branch to what its layer's window misses of the teacher's attention."""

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
from read_twice.conversion.distill.probe import Attention, probe
from read_twice.core.layout import Layout
from read_twice.modeling_jrt.branch import SHARPNESS
from read_twice.modeling_jrt.window import rotate

LEARNING_RATE = 3e-3
PATTERN_WEIGHT = 0.3  # of the loss on where the branch looks, beside that on its output
KEPT_QUERIES, STEP_QUERIES = 288, 96  # of each example
REPLAY_BYTES = 3 * 2**30
FIRST_EXAMPLES = 3  # from which the feature maps start
ENCODER_OFFSET = -2.0  # lowers the encoder's strength at first, because it has had no target


class Sample(NamedTuple):
    """One layer's view of one example: keys for all tokens, and queries for those at `places`."""

    x: Tensor
    k: Tensor
    v: Tensor
    places: Tensor
    q: Tensor
    full: Tensor
    windowed: Tensor
    sink_share: Tensor

    def cast(self, dtype: torch.dtype) -> "Sample":
        return Sample(*(part.to(dtype) if part.is_floating_point() else part for part in self))


def fit_branches(model: Any, examples: Examples, meter: Meter, seed: int) -> None:
    """A teacher pass costs more than many steps of a branch, so recent examples are kept and used again."""
    mixers = {index: block.mixer for index, block in enumerate(model.model.layers) if block.mixer.branch is not None}
    optimizers = {
        index: torch.optim.Adam(parameter_groups(mixer.branch.requires_grad_(True), LEARNING_RATE, 5))
        for index, mixer in mixers.items()
    }
    name = f"transfer {seed} {PartialState().process_index}"
    rng, replay = random.Random(name), deque[dict[int, Sample]]()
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
                error, pattern = _losses(mixer, rng.choice(replay)[index].cast(torch.float32), rng)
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
def _record(model: Any, ids: Tensor, mixers: dict[int, Any], rng: random.Random) -> dict[int, Sample]:
    samples = {}

    def keep(index: int, seen: Attention) -> Tensor:
        if index in mixers:
            beyond = range(min(mixers[index].branch.covered, len(ids) - 1), len(ids))
            places = torch.tensor(rng.sample(beyond, min(len(beyond), KEPT_QUERIES)), device=model.device)
            x, q, k, v = seen.heads
            samples[index] = Sample(x, k, v, places, *(part[:, places] for part in (q, *seen[1:]))).cast(torch.bfloat16)
        return seen.full

    probe(model, ids, keep)
    return samples


def _roots(x: Tensor) -> tuple[Tensor, Tensor]:
    """The square root of the rows' covariance, and its inverse."""
    values, vectors = torch.linalg.eigh(torch.cov(x.T, correction=0))
    values = values.clamp(min=1e-4 * float(values[-1]) + 1e-12).sqrt()
    return vectors * values @ vectors.T, vectors / values @ vectors.T


@torch.no_grad()
def _start_from_teacher(branch: Any, samples: list[Sample]) -> None:
    """Keeps the directions that move the teacher's scores most, centred and whitened so that strangers score near 0."""
    queries, keys = (torch.cat([getattr(sample, name)[0] for sample in samples]) for name in ("q", "k"))
    size = min(branch.feature_dim, keys.shape[-1])
    for group, k in enumerate(keys.unbind(1)):
        heads = slice(group * branch.per_group, (group + 1) * branch.per_group)
        centres = queries[:, heads].mean(0)
        (q_root, q_inverse), (k_root, k_inverse) = _roots((queries[:, heads] - centres).flatten(0, 1)), _roots(k)
        left, _, right = torch.linalg.svd(q_root @ k_root)
        for part, index, weight, centre in (
            (branch.queries, heads, q_inverse @ left, centres),
            (branch.decoder.keys, group, k_inverse @ right.T, k.mean(0)),
        ):
            part.weight[index, :, :size], part.bias[index, :size] = weight[:, :size], -centre @ weight[:, :size]
    for part in (branch.gates, branch.evidence, branch.decoder.strength):
        part.weight.zero_()
    for parameter in branch.parameters():
        broadcast(parameter.detach())


def _losses(mixer: Any, sample: Sample, rng: random.Random) -> tuple[Tensor, Tensor]:
    """The share of the window's squared error that is left, and the cross-entropy on the teacher's distant targets.

    A few queries against every key is cheaper than the recurrent form, and shows where each query looks.
    """
    branch, length = mixer.branch, sample.x.shape[1]
    chosen = rng.sample(range(len(sample.places)), min(len(sample.places), STEP_QUERIES))
    places, (q, full, windowed, sink_share) = sample.places[chosen], (part[:, chosen] for part in sample[4:])
    distance = places[:, None] - torch.arange(length, device=places.device)

    def scores(q: Tensor, k: Tensor) -> Tensor:
        grouped = q[0].unflatten(1, (-1, branch.per_group))
        return torch.einsum("tgrd,sgd->grts", grouped * k.shape[-1] ** -0.5, k[0])

    keys, strength, values = branch.decoder(sample.x, sample.k, sample.v)
    kernel = ((scores(branch.query(q), keys) + 1).square() + 1) * (distance >= 0)  # twice 1 + z + z^2 / 2
    weights = kernel / kernel.sum(-1, keepdim=True)
    found = torch.einsum("grts,sgd->tgrd", weights, values[0]).flatten(1, 2)[None]
    plain = (SHARPNESS * strength + 1).square() + 1
    mean = ((plain * values).cumsum(1) / plain.cumsum(1))[:, places]
    output = branch.mix(sample.x[:, places], windowed, sink_share, found, mean, places[None])
    error = F.linear((output - full).flatten(2), mixer.o_proj.weight).square().sum()

    with torch.no_grad():
        before = F.linear((windowed - full).flatten(2), mixer.o_proj.weight).square().sum()
        cos, sin = mixer.rotary.table(Layout(1, length, places.new_zeros(1)), places.device)
        logits = scores(rotate(q, (cos[:, places], sin[:, places])), rotate(sample.k, (cos, sin)))
        is_lost = (distance >= mixer.window) & (places[:, None] - distance >= mixer.sinks)
        peaks = logits.masked_fill_(distance < 0, -torch.inf).softmax(-1).square_().mul_(is_lost)
    return error / (before + 1e-9), -(peaks * (weights + 1e-9).log()).sum() / (peaks.sum() + 1e-9)
