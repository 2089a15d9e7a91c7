"""Tunes the branches end to end through `Trainer`: KL to the teacher on text, and the answers' likelihood."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainingArguments,
)

from read_twice.conversion.distill.budget import ComputeBudget, Meter, parameter_groups
from read_twice.conversion.distill.examples import PIECES, Examples
from read_twice.modeling_jrt.model import JRTCache, JRTForCausalLM
from read_twice.modeling_jrt.prefix import set_prefix
from read_twice.runtime.labels import IGNORE
from read_twice.runtime.layer_states import HybridState
from read_twice.runtime.layout import Layout
from read_twice.support.settings import write_json
from read_twice.training.resuming import last_whole_checkpoint

Written = dict[int, tuple[Tensor, ...]]  # for each layer with a branch: its input, keys and values


@dataclass
class Context:
    """Tokens that went through the trunk once, without gradients.

    Only the branches' states are computed again for each piece. So a step costs little more than the piece's own
    tokens, and its loss still reaches the encoder and the decoder that wrote those states.
    """

    ids: Tensor
    prefix: int
    cache: JRTCache
    written: Written

    @classmethod
    @torch.no_grad()
    def read(cls, student: JRTForCausalLM, ids: Tensor, prefix: int) -> "Context":
        cache = JRTCache()
        return cls(ids, prefix, cache, _run(student, ids, cache, prefix_lengths=[prefix])[1])

    def extend(self, student: JRTForCausalLM, ids: Tensor) -> "tuple[Tensor, Context]":
        """The last hidden states of the next tokens, and the context that includes them."""
        cache = self.cache.detach()
        layout = Layout(1, len(self.ids), ids.new_zeros(1))
        set_prefix(layout, ids.new_tensor([self.prefix]), student.config.encoder_length)
        for index, parts in self.written.items():
            state = cache.snapshot and cache.snapshot.states[index]
            assert isinstance(state, HybridState)
            branch = student.model.layers[index].mixer.branch.read(*parts, layout)
            cache.replace_layer(index, state._replace(branch=branch))
        hidden, new = _run(student, ids, cache)
        written = {i: tuple(torch.cat(pair, 1) for pair in zip(self.written[i], new[i], strict=True)) for i in new}
        return hidden, Context(torch.cat([self.ids, ids]), self.prefix, cache.detach(), written)


def _run(student: JRTForCausalLM, ids: Tensor, cache: JRTCache, **options: Any) -> tuple[Tensor, Written]:
    branches = {block.mixer.branch: index for index, block in enumerate(student.model.layers) if block.mixer.branch}
    written: Written = {}

    def note(branch: Any, args: tuple[Any, ...]) -> None:
        written[branches[branch]] = args[0].x.detach(), args[0].k.detach(), args[0].v.detach()

    hooks = [branch.register_forward_pre_hook(note) for branch in branches]
    try:
        return student.model(ids[None], cache=cache, **options).last_hidden_state[0], written
    finally:
        for hook in hooks:
            hook.remove()


SECONDS_BETWEEN_CHECKPOINTS = 120
SPENT = "spent.json"


class Episodes(Dataset[dict[str, Any]]):
    """Read in order, it gives each of `lanes` (the rows of a batch, over all processes) one episode after another."""

    def __init__(self, examples: Examples, recall_share: float, seed: int, lanes: int) -> None:
        self.recall_share = recall_share
        self.seed = seed
        self.lanes = lanes
        self.examples = examples
        self.current = dict[int, tuple[int, list[dict[str, Any]]]]()

    def __len__(self) -> int:
        return self.lanes * 2**24  # more than any budget reads

    def __getitem__(self, index: int) -> dict[str, Any]:
        step, lane = divmod(index, self.lanes)
        number = step // PIECES * self.lanes + lane
        if lane not in self.current or self.current[lane][0] != number:
            is_recall = int((number + 1) * self.recall_share) > int(number * self.recall_share)
            self.current[lane] = number, self.examples.episode(f"tuning {self.seed} {number}", is_recall)
        return self.current[lane][1][step % PIECES]


def _as_batch(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    return {"pieces": pieces}


class Distiller(nn.Module):
    """Only the branches are its submodules, so Trainer wraps, optimises and saves nothing else."""

    def __init__(self, student: PreTrainedModel, teacher: PreTrainedModel) -> None:
        super().__init__()
        self.models = (student, teacher)
        self.tokens = 0
        self.losses = list[Tensor]()
        self.branches = nn.ModuleList(block.mixer.branch for block in student.model.layers if block.mixer.branch)
        self.contexts: dict[int, list[Context]] = {}  # for each row, the last step's start and end
        self.teacher_caches: dict[int, tuple[Tensor, Any]] = {}

    def forward(self, pieces: list[dict[str, Any]]) -> dict[str, Tensor]:
        loss = torch.stack([self._loss(row, **piece) for row, piece in enumerate(pieces)]).mean()
        self.losses.append(loss.detach())
        return {"loss": loss}

    def _loss(self, row: int, before: Tensor, ids: Tensor, prefix: int, targets: Tensor | None = None) -> Tensor:
        student = self.models[0]
        known = (old for old in self.contexts.get(row, ()) if old.prefix == prefix and torch.equal(old.ids, before))
        if (context := next(known, None)) is None:
            context = Context.read(student, before, prefix)
            self.tokens += len(before)
        hidden, extended = context.extend(student, ids)
        self.contexts[row] = [context, extended]
        self.tokens += len(ids)
        if targets is not None:
            return F.cross_entropy(student.lm_head(hidden[targets != IGNORE]).float(), targets[targets != IGNORE])
        found = student.lm_head(hidden).float().log_softmax(-1)
        return F.kl_div(found, self._taught(row, before, ids), reduction="batchmean", log_target=True)

    @torch.no_grad()
    def _taught(self, row: int, before: Tensor, ids: Tensor) -> Tensor:
        read, cache = self.teacher_caches.get(row, (before[:0], None))
        whole = torch.cat([before, ids])
        is_known = torch.equal(read, before)
        output = self.models[1](
            (ids if is_known else whole)[None],
            cache=cache if is_known else None,
            use_cache=True,
            logits_to_keep=len(ids),
        )
        self.teacher_caches[row] = whole, output.cache
        return output.logits[0].float().log_softmax(-1)


class Spending(TrainerCallback):
    """Ends training when the budget is spent, and keeps what was spent in every checkpoint."""

    def __init__(self, meter: Meter, distiller: Distiller) -> None:
        self.meter = meter
        self.distiller = distiller
        self.saved = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        self.meter.add(self.distiller.tokens, float(torch.stack(self.distiller.losses).mean()))
        self.distiller.tokens = 0
        self.distiller.losses = []
        control.should_training_stop = self.meter.progress == 1
        (is_due,) = broadcast_object_list([time.monotonic() - self.saved >= SECONDS_BETWEEN_CHECKPOINTS])
        if is_due and not control.should_training_stop:
            control.should_save, self.saved = True, time.monotonic()
        if control.should_save and args.should_save:  # before Trainer's own state, which marks a checkpoint as whole
            folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
            write_json(folder / SPENT, {"seconds": self.meter.seconds, "tokens": self.meter.tokens})


def tune(
    student: PreTrainedModel,
    teacher: PreTrainedModel,
    data: Episodes,
    budget: ComputeBudget,
    training: TrainingArguments,
) -> Meter:
    checkpoint = last_whole_checkpoint(Path(training.output_dir))
    spent = json.loads((Path(checkpoint) / SPENT).read_bytes()) if checkpoint else {}
    distiller = Distiller(student, teacher)
    meter = Meter(budget, "Tuning end to end", **spent)
    distiller.requires_grad_(True)
    groups = parameter_groups(distiller, training.learning_rate, 20)
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=training.weight_decay)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: meter.rate)
    trainer = Trainer(
        distiller, training, _as_batch, data, callbacks=[Spending(meter, distiller)], optimizers=(optimizer, schedule)
    )
    for display in (PrinterCallback, ProgressCallback):  # they count steps, whose number is not known
        trainer.remove_callback(display)
    trainer.train(checkpoint)
    return meter
