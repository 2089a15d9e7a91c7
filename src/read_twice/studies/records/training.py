"""Starts a small model so that it soon learns to copy, and trains it on invented steps through `Trainer`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel, PreTrainedTokenizerFast, Trainer, TrainingArguments

from read_twice.modeling_jrt.model import GatedConv, PrefixLinearAttention
from read_twice.studies.records.collator import LessonCollator
from read_twice.studies.records.lessons import Steps
from read_twice.studies.records.recipe import Course
from read_twice.studies.small_models import new_model
from read_twice.training.muon import Muon
from read_twice.training.run import train

HINT_CHANNEL = 0
DECAYING_SHARE = 0.6  # of the steps, over which the learning rate falls to zero
TRAINER_FIELDS = {
    "per_device_train_batch_size": 1,  # an item is a whole step
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",  # as the curriculum needs
    "lr_scheduler_type": "warmup_stable_decay",
    "warmup_steps": 0.02,
    "weight_decay": 0.01,
    "remove_unused_columns": False,
    "logging_steps": 100,
    "save_steps": 500,
}


def new_copying_model(course: Course, tokenizer: PreTrainedTokenizerFast, seed: int) -> PreTrainedModel:
    """Returns random weights of a kind that learns to copy within minutes. No circuit is set.

    The tied embeddings are large, so that they stay apart and any token is copied alike. The other weights are large
    enough to be heard beside them.
    """
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    tokens |= {"mask_token_id": tokenizer.mask_token_id} if course.architecture == "jrt" else {}
    model = new_model(course.architecture, seed, **{"initializer_range": 0.1} | course.shape | tokens)
    with torch.no_grad():
        model.model.embed_tokens.weight.normal_()
        model.model.norm.weight.fill_(1 / model.config.hidden_size)  # keeps the first logits small
        for module in model.modules():
            if isinstance(module, GatedConv) and module.in_proj.bias is not None:
                _, gate_bias = module.in_proj.bias.chunk(2)
                gate_bias.fill_(1)  # an open gate lets the convolution shift tokens
            if isinstance(module, PrefixLinearAttention):
                _start_mimetically(module)
    return model


def _start_mimetically(attention: PrefixLinearAttention) -> None:
    """Keys start as the queries, and the output undoes the values, so a token first attends to its like and copies it.

    Trockman and Kolter (2023) call this mimetic initialisation. Without it, Based often never learns to find a field.
    """
    attention.k_proj.weight.copy_(attention.q_proj.weight)
    if attention.use_encoder:
        attention.encoder_k_proj.weight.copy_(attention.q_proj.weight)
    nn.init.orthogonal_(attention.v_proj.weight)
    attention.o_proj.weight.copy_(attention.v_proj.weight.T / 2)


def hint_loss(hidden: Tensor, hints: Tensor) -> Tensor:
    """How badly one channel tells the value that is asked for from the other values. The two kinds weigh alike.

    Args:
        hidden: [batch, length, hidden], a layer's output.
        hints: [batch, length], 1, 0 or IGNORE.
    """
    scores = hidden[..., HINT_CHANNEL].float()
    missed = _mean_where(hints == 1, F.softplus(-scores))
    mistaken = _mean_where(hints == 0, F.softplus(scores))
    return (missed + mistaken) / 2


def _mean_where(is_counted: Tensor, losses: Tensor) -> Tensor:
    return (losses * is_counted).sum() / is_counted.sum().clamp(min=1)


class HintedTrainer(Trainer):
    """Adds `hint_loss` after `hint_layer` layers, for batches that have `hints`."""

    def __init__(self, *args: Any, hint_layer: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.hint_layer = hint_layer
        self.model_accepts_loss_kwargs = False  # each batch's loss is its own mean

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **_: Any) -> Any:
        hints = inputs.pop("hints", None)
        outputs = model(**inputs, output_hidden_states=hints is not None)
        loss = outputs.loss
        if hints is not None:
            loss = loss + hint_loss(outputs.hidden_states[self.hint_layer], hints)
        return (loss, outputs) if return_outputs else loss


def train_on_steps(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    course: Course,
    steps: Steps,
    training: TrainingArguments,
    checkpoint: str | None,
) -> None:
    """Trains with Muon, and saves the model in `training.output_dir`."""
    items_per_update = training.world_size * training.train_batch_size * training.gradient_accumulation_steps
    updates = training.max_steps if training.max_steps > 0 else len(steps) // items_per_update
    if training.lr_scheduler_type == TRAINER_FIELDS["lr_scheduler_type"] and not training.lr_scheduler_kwargs:
        training.lr_scheduler_kwargs = {"num_decay_steps": int(updates * DECAYING_SHARE), "decay_type": "linear"}
    new_trainer: Callable[..., Trainer] = partial(HintedTrainer, hint_layer=course.hint_layer)
    train(
        training,
        checkpoint,
        [],
        new_trainer=new_trainer,
        model=model,
        processing_class=tokenizer,
        train_dataset=steps,
        data_collator=LessonCollator(model.config, course.second_loss),
        optimizers=(Muon(model, training.learning_rate, training.weight_decay), None),
    )
