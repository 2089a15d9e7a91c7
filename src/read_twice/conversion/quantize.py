"""Makes a quantised copy of a model. Four bits are rounded as GPTQ does (arXiv 2210.17323)."""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from read_twice.configuration.base import RecurrentConfig
from read_twice.kernels.extension import release
from read_twice.kernels.quantized.format import GROUP_INPUTS, four_bit_scales, nearest_integers, pack_four_bits
from read_twice.runtime.decoding import Decoder
from read_twice.runtime.generate import prefill
from read_twice.runtime.plan import ReadingPlan
from read_twice.runtime.quantization import (
    IntegerWeightsConfig,
    checked_and_packed,
    gather_quantized,
    is_stored_as_integers,
    modules_to_quantize,
)
from read_twice.support.checks import require

SAMPLE_LENGTH, SAMPLES, WRITTEN_TOGETHER = 256, 32, 16  # the first is in tokens
DAMPING = 0.2  # of an input's median square, so that a small sample is not fitted too closely. A few inputs are huge.
COLUMNS_AT_ONCE = 128


@torch.no_grad()
def written_samples(model: PreTrainedModel) -> list[Tensor]:
    """Text that the model writes itself after random first tokens. It is seeded, and leaves torch's own seed alone."""
    generator = torch.Generator().manual_seed(0)
    size = model.config.unpadded_vocab_size or model.config.vocab_size
    samples: list[Tensor] = []
    for ids in tqdm(torch.randint(size, (SAMPLES, 1), generator=generator).split(WRITTEN_TOGETHER), "Writing samples"):
        cache, logits = prefill(model, ids, plan=ReadingPlan())
        with cache.transaction(model.get_decoder(), is_callers=False):
            decoder = Decoder(model, cache, keeps_state=False)
            while ids.shape[1] < SAMPLE_LENGTH:
                tokens = torch.multinomial(logits[:, :size].cpu().softmax(-1), 1, generator=generator)
                ids = torch.cat([ids, tokens], dim=1)
                logits = decoder.read(tokens.to(model.device))
        samples += ids
    return samples


def samples_from(texts: Sequence[Sequence[int]]) -> list[Tensor]:
    """Stretches from all over some tokenized texts."""
    pieces = [piece for ids in texts if ids for piece in torch.tensor(ids).split(SAMPLE_LENGTH)]
    places = torch.linspace(0, len(pieces) - 1, min(SAMPLES, len(pieces))).round().long()
    return [pieces[place] for place in places.tolist()]


@torch.no_grad()
def calibrated_weights(model: PreTrainedModel, samples: Sequence[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each projection's name and bytes, a layer at a time. `model` is not changed."""
    backbone = model.get_decoder()
    embeddings = (backbone.embed_tokens(ids[None].to(model.device)).float() for ids in samples)
    streams = [each * model.config.embedding_multiplier for each in embeddings]
    layouts = [backbone.lay_out(hidden, None, None, None) for hidden in streams]
    for layout in layouts if model.config.has_encoder else ():
        backbone._place_prefix(layout, None, torch.tensor([(layout.length + 1) // 2]), None, None)
    for index, stored in enumerate(tqdm(backbone.layers, "Calibrating")):
        block = copy.deepcopy(stored).float()
        names = {module: name for name, module in block.named_modules(prefix=f"model.layers.{index}")}
        linears = [m for name, m in block.named_modules() if type(m) is nn.Linear and is_stored_as_integers(name)]
        moments = _SecondMoments(linears)
        streams = [block.run(hidden, layout, None).output for hidden, layout in zip(streams, layouts, strict=True)]
        for linear, moment in moments.finish().items():
            yield names[linear], pack_four_bits(*rounded_in_turn(linear.weight.float(), moment))


class _SecondMoments:
    """Adds up x^T x over the inputs of some projections. Those that read one tensor share the product."""

    def __init__(self, linears: Sequence[nn.Module]) -> None:
        self.sums: dict[nn.Module, Tensor] = {}
        self.latest: tuple[Tensor, Tensor] | None = None
        self.hooks = [linear.register_forward_pre_hook(self._add) for linear in linears]

    def _add(self, linear: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self.latest is None or self.latest[0] is not inputs[0]:
            rows = inputs[0].flatten(0, -2).float()
            self.latest = inputs[0], rows.T @ rows
        self.sums[linear] = self.sums.get(linear, 0) + self.latest[1]

    def finish(self) -> dict[Any, Tensor]:
        for hook in self.hooks:
            hook.remove()
        return self.sums


def rounded_in_turn(weight: Tensor, moment: Tensor) -> tuple[Tensor, Tensor]:
    """The integers, [outputs, inputs], and their scales, [outputs, groups]. The largest inputs go first."""
    inputs = weight.shape[1]
    order = moment.diagonal().argsort(descending=True)
    damped = (moment / moment.diagonal().median().clamp(min=1e-6 * moment.diagonal().mean() + 1e-30))[order][
        :, order
    ].double()
    damped.diagonal().add_(DAMPING)
    # Row i says how an error in column i is best spread over the later ones.
    spread = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True).float()

    in_groups = functools.partial(F.pad, pad=(0, -inputs % GROUP_INPUTS))
    importance = in_groups(spread.diagonal()[order.argsort()] ** -2).view(-1, GROUP_INPUTS)
    scales = four_bit_scales(in_groups(weight).unflatten(1, (-1, GROUP_INPUTS)), importance)[..., 0]

    columns, steps = weight.T[order], scales.float().T[order // GROUP_INPUTS]  # each [inputs, outputs]
    integers = torch.empty_like(columns)
    for start in range(0, inputs, COLUMNS_AT_ONCE):
        end = min(start + COLUMNS_AT_ONCE, inputs)
        errors = torch.empty_like(columns[start:end])
        for i in range(start, end):
            column = columns[i] - spread[start:i, i] @ errors[: i - start]
            integers[i] = nearest_integers(column, steps[i], -8, 7)
            errors[i - start] = (column - integers[i] * steps[i]) / spread[i, i]
        columns[end:] -= spread[start:end, end:].T @ errors
    return integers[order.argsort()].T, scales


BITS = {"int8": 8, "int4": 4}


@torch.no_grad()
def quantize(
    model: PreTrainedModel,
    kind: str,
    samples: Sequence[Tensor] = (),
    dtype: torch.dtype | None = None,
    consumes: bool = False,
) -> PreTrainedModel:
    """A quantised copy that shares no memory with the model. It is made one tensor at a time.

    Args:
        model: one of ours.
        kind: a name in BITS.
        samples: ids on which int4 is calibrated.
        dtype: of the weights that stay floats. By default the model's.
        consumes: whether to release each weight of the model once it has been read, which ruins the model.
    """
    require(kind in BITS, f"--quantize must be one of {', '.join(BITS)}, not {kind!r}.")
    require(
        isinstance(model.config, RecurrentConfig),
        f"--quantize is for JRT and GatedSSM models, not {model.config.model_type}. Drop it or, for a Llama, "
        "Mistral or Qwen, give --slots too.",
    )
    require(
        getattr(model.config, "quantization_config", None) is None,
        "This model is quantised already, and a second rounding would add to the first; start from its original.",
    )
    config = copy.deepcopy(model.config)
    config.quantization_config = IntegerWeightsConfig(BITS[kind]).to_dict()
    quantized = type(model).from_pretrained(
        None,
        config=config,
        state_dict=_quantized_tensors(model, BITS[kind], samples, consumes),
        dtype=dtype or model.dtype,
        generation_config=copy.deepcopy(model.generation_config),
    )
    quantized.name_or_path = quantized.config.name_or_path = model.name_or_path
    gather_quantized(quantized)
    return quantized


def _quantized_tensors(
    model: PreTrainedModel, bits: int, samples: Sequence[Tensor], consumes: bool
) -> dict[str, Tensor]:
    tensors = {f"{name}.weight": stored for name, stored in (calibrated_weights(model, samples) if samples else ())}
    packed: dict[Tensor, Tensor] = {}  # by weight, so that tied ones stay tied
    for name, module, packing in modules_to_quantize(model, bits):
        weight = module.weight
        if weight not in packed and f"{name}.weight" not in tensors:
            packed[weight] = checked_and_packed(name, weight, packing.bits)
        if weight in packed:
            tensors[f"{name}.weight"] = packed[weight]
        if consumes:
            release(weight)
    return tensors | {name: tensor.clone() for name, tensor in model.state_dict().items() if name not in tensors}
