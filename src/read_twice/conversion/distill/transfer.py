"""Fits each linear branch to what its layer's window misses of the teacher's attention."""

import itertools
import random
from collections import deque
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast
from torch import Tensor

from read_twice.conversion.distill.budget import Meter, average_gradients, parameter_groups
from read_twice.conversion.distill.examples import Examples
from read_twice.conversion.distill.fit_losses import Sample, fit_losses
from read_twice.conversion.distill.probe import ProbedAttention, probe
from read_twice.modeling_jrt.distilled import LinearBranch
from read_twice.modeling_jrt.model import JRTForCausalLM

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
        (q_root, q_inverse), (k_root, k_inverse) = _roots((queries[:, heads] - centres).flatten(0, 1)), _roots(k)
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
