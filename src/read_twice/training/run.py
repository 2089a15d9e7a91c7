"""A `Trainer` run that resumes, and leaves a whole model in its folder."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainingArguments

from read_twice.support.checks import require
from read_twice.training.resuming import Recorder


def with_lora(model: PreTrainedModel, rank: int | None, **options: Any) -> PreTrainedModel | PeftModel:
    """The model under a new adapter of this rank, or as it is for None. `options` go to `LoraConfig`.

    A model that already has its adapter keeps it, to be trained further.
    """
    if rank is None:
        return model
    if isinstance(model, PeftModel):
        _require_trainable_as(model.active_peft_config, rank, options)
        return model
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, **options))


def _require_trainable_as(config: Any, rank: int, options: Mapping[str, Any]) -> None:
    cure = "For a new adapter, merge this one first: `read-twice convert ADAPTER DST`."
    require(isinstance(config, LoraConfig), f"--lora trains an adapter further only if it is a LoRA. {cure}")
    require(config.r == rank, f"The adapter has rank {config.r}; pass --lora {config.r} to train it further. {cure}")
    lacking = set(options.get("modules_to_save") or ()) - set(config.modules_to_save or ())
    require(
        not lacking,
        f"The adapter has no gates of its own to train; drop --train-gates. {cure}",
    )


class _NoStepsLeft(Exception):
    pass


class _StopIfComplete(TrainerCallback):
    """Resumed from its very last step, Trainer would take one more."""

    def on_epoch_begin(self, args: TrainingArguments, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps and not args.load_best_model_at_end:  # which only Trainer can load
            raise _NoStepsLeft


def _take_remaining_steps(trainer: Trainer, checkpoint: str | None) -> None:
    trainer.add_callback(_StopIfComplete)
    try:
        trainer.save_metrics("train", trainer.train(checkpoint).metrics)
    except _NoStepsLeft:
        trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)


def train(
    training: TrainingArguments,
    checkpoint: str | None,
    callbacks: Sequence[TrainerCallback],
    flags: Mapping[str, Any] | None = None,
    new_trainer: Callable[..., Trainer] = Trainer,
    **parts: Any,
) -> None:
    """`parts` go to `Trainer`. Its state is written last, so it marks a finished run. `flags` are a `Job`'s."""
    folder = Path(training.output_dir)
    require(
        checkpoint or not any(folder.glob("*.safetensors")),
        f"{folder} holds a model but no checkpoint to resume from. Choose another --output_dir.",
    )
    if flags is not None:
        recorder = Recorder(training, flags, parts["model"], parts["processing_class"], parts["train_dataset"])
        recorder.require_same_run(checkpoint)
        callbacks = [*callbacks, recorder]
    trainer = new_trainer(args=training, **parts)
    trainer.callback_handler.callbacks[:0] = callbacks  # ahead of TensorBoard and the like, which then get their values
    if trainer.is_world_process_zero():
        trainable = sum(parameter.numel() for parameter in trainer.model.parameters() if parameter.requires_grad)
        print(f"Training {trainable:,} parameters on {len(parts['train_dataset']):,} examples.", flush=True)
    _take_remaining_steps(trainer, checkpoint)
    if parts.get("eval_dataset") is not None:
        metrics = trainer.evaluate()
        metrics["eval_perplexity"] = math.exp(min(metrics["eval_loss"], 700))
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)
    trainer.model.config.use_cache = True  # Trainer turns it off for training
    trainer.save_model()
    trainer.save_state()
    if trainer.is_world_process_zero():
        print(f"Wrote {folder}")


LEFT_OUT = {  # by model type, the projections that cannot have an adapter
    **dict.fromkeys(("falcon_h1", "mamba2", "nemotron_h"), r".*\.out_proj"),  # PEFT refuses these
    "zamba2": r".*\.shared_transformer\..*",  # layers share these weights, so merging would give each all the updates
}


def with_lora_on_projections(model: PreTrainedModel, rank: int | None, **options: Any) -> PreTrainedModel | PeftModel:
    """The model under an adapter on every projection that can have one, or as it is for None."""
    left_out = LEFT_OUT.get(model.config.model_type)
    return with_lora(model, rank, target_modules="all-linear", exclude_modules=left_out, **options)
