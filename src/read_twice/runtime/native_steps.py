"""Calls csrc/decoder.h: a whole decode step, from tokens to logits, as one native call."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from read_twice.kernels.extension import address, addresses, load, new_floats
from read_twice.kernels.layer_ops.native import NativeDense, UnreadableError
from read_twice.kernels.quantized.op import quantized_dense
from read_twice.runtime.layers import RMSNorm
from read_twice.runtime.layout import Layout
from read_twice.runtime.native_layers import NativeLayer, NativeLayers, NativeParts
from read_twice.runtime.quantization import QuantizedEmbedding
from read_twice.runtime.snapshot import Snapshot

STEPS_AT_ONCE = 64  # tokens that the windows are given room for


class NativeSteps:
    """A copy of a state that native code advances in place. Raises UnreadableError if a module must run as a module."""

    def __init__(self, model: Any, runner: NativeLayers, before: Snapshot, room: int) -> None:
        backbone = model.model
        parts = NativeParts()
        width = model.config.hidden_size
        self.batch = len(before.positions)
        self.room = room
        self.hooks_made = RemovableHandle.next_id
        layers: list[NativeLayer] = [form for form in map(runner.form_of, backbone.layers) if form is not None]
        if len(layers) < len(backbone.layers) or not all(layer.suits(self.batch) for layer in layers):
            raise UnreadableError("A layer must run as a module.")
        if model.dtype not in (torch.float32, torch.bfloat16):
            raise UnreadableError("The native step does not round as float16 does.")
        embedding = _embedding(backbone, parts, width)
        head = parts.dense(model, "lm_head", width)
        norm = parts.norm(backbone, "norm", width)
        self.tokens = embedding[-1]
        self.vocabulary = head[-1]
        self.takes_prompts = all(layer.mixer.takes_prompts for layer in layers)

        self.before = before
        self.read_ids = list[Tensor]()
        self.past, self.last_hidden = before.positions.clone(), new_floats((self.batch, width))
        layout = Layout(self.batch, room, before.positions)
        self.calls = [layer.begin(layout, own, in_place=True) for layer, own in zip(layers, before.states, strict=True)]
        unset = dict.fromkeys(("hidden", "out", "batch", "length", "threads"), 0)  # each step sets these
        rates = torch.tensor(max((layer.mixer.rates for layer in layers), key=len), dtype=torch.float64, device="cpu")
        is_bf16 = model.dtype == torch.bfloat16
        self.extension = load()
        self.held = parts, layers, rates
        kernels = [layer.mixer.kernel for layer in layers]
        self.decoder = self.extension.new_decoder(
            **addresses(rates=rates, past=self.past, last_hidden=self.last_hidden),
            embedding=embedding, head=head, norm=norm, eps=parts.child(backbone, "norm", RMSNorm).eps,
            embedding_multiplier=model.config.embedding_multiplier, logit_scale=model.config.logit_scale,
            pairs=len(rates), batch=self.batch,
            rounds_output=is_bf16, rounds_residual=is_bf16 and not model.config.residual_in_fp32,
            layers=[(kernel, call.arguments | unset) for kernel, call in zip(kernels, self.calls, strict=True)],
        )  # fmt: skip

    def can_read(self, length: int) -> bool:
        return length <= self.room and self.hooks_made == RemovableHandle.next_id

    def read(self, ids: Tensor) -> Tensor:
        """From [batch, length] to the logits after each row's last token, [batch, vocabulary]."""
        ids = ids.to(torch.int64).contiguous()
        is_known = all(0 <= token < self.tokens for row in ids.tolist() for token in row)
        if not (is_known and len(ids) == self.batch and 0 < ids.shape[1] <= self.room):
            raise IndexError(f"These tokens do not fit a batch of {self.batch} and a vocabulary of {self.tokens}.")
        logits = torch.empty(self.batch, self.vocabulary, dtype=torch.float32, device="cpu")
        pieces = [ids] if self.takes_prompts else [column.contiguous() for column in ids.split(1, dim=1)]
        for piece in pieces:
            self.extension.decode(
                decoder=self.decoder, tokens=piece.data_ptr(), logits=address(logits if piece is pieces[-1] else None),
                length=piece.shape[1], threads=torch.get_num_threads(),
            )  # fmt: skip
        self.room -= ids.shape[1]
        self.read_ids.append(ids)
        return logits

    def snapshot(self) -> Snapshot:
        """It shares this object's memory, so another `read` would change it."""
        ids = torch.cat(self.read_ids, dim=1)
        states = tuple(call.state_after(ids.shape[1]) for call in self.calls)
        history = self.before.history.extended(ids, None, ids.shape[1])
        return Snapshot(states, self.past, self.before.prefix, self.last_hidden, history)


def _embedding(backbone: nn.Module, parts: NativeParts, width: int) -> NativeDense:
    if type(backbone._modules["embed_tokens"]) is QuantizedEmbedding:
        module = parts.child(backbone, "embed_tokens", QuantizedEmbedding)
        if (module.packing.bits, module.packing.inputs) != (8, width):
            raise UnreadableError("The embedding is of another size.")
        parts.held.append(stored := module.weight.data)
        return quantized_dense(stored, None, module.packing)
    module = parts.child(backbone, "embed_tokens", nn.Embedding)
    if module.max_norm is not None:
        raise UnreadableError("The embedding changes its rows.")
    return parts.weights(module, "weight", module.num_embeddings * width), (0, 0), width, module.num_embeddings
