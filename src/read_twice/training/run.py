"""A `Trainer` run that resumes, and leaves a whole model in its folder."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import safe_open
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainingArguments

from read_twice.modeling_gated_ssm.scaling import (
    GATES_FILE,
    ScaleGuard,
    find_gates,
    guard_of,
    has_gates,
    load_gates,
    save_gates,
)
from read_twice.support.checks import require
from read_twice.training.resuming import Recorder


class _NoStepsLeft(Exception):
    pass


class _StopIfComplete(TrainerCallback):
    """Resumed from its very last step, Trainer would take one more."""

    def on_epoch_begin(self, args: TrainingArguments, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps and not args.load_best_model_at_end:  # which only Trainer can load
            raise _NoStepsLeft


def _guard_of_hybrid_under_adapter(model: PreTrainedModel) -> ScaleGuard | None:
    if not (isinstance(model, PeftModel) and has_gates(model)) or find_gates(model).go_with_adapters:
        return None
    return guard_of(find_gates(model))


class _KeepGates(TrainerCallback):
    """Puts a hybrid's changed gates in each checkpoint of its adapter, and takes them out again."""

    def __init__(self, guard: ScaleGuard, checkpoint: str | None) -> None:
        self.guard = guard
        self.checkpoint = checkpoint

    def _restore(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        path = Path(checkpoint, GATES_FILE)
        if path.exists():
            load_gates(self.guard.gates, path)
        else:  # a scale from the flags is the same again, but trained gates would be lost
            are_trained = self.guard.gates.holders()[0][0].A_log.requires_grad
            require(not are_trained, f"{path} was not written. Resume from an earlier checkpoint.")

    def on_train_begin(self, args: TrainingArguments, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        self._restore(self.checkpoint)

    def on_save(self, args: TrainingArguments, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        are_trained = self.guard.gates.holders()[0][0].A_log.requires_grad
        if args.should_save and (self.guard.has_changed or are_trained):
            save_gates(self.guard.gates, Path(args.output_dir, f"checkpoint-{state.global_step}", GATES_FILE))

    def on_train_end(self, args: TrainingArguments, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        if args.load_best_model_at_end:
            self._restore(state.best_model_checkpoint)


class _ReloadRenamedWeights(TrainerCallback):
    """Trainer loads a checkpoint's tensors by the names in its files, and skips those that the model does not have.

    transformers saves many models under other names than it holds, and only `from_pretrained` translates them.
    """

    def __init__(self, model: PreTrainedModel, checkpoint: str | None) -> None:
        self.model = model
        self.checkpoint = checkpoint

    def _restore(self, checkpoint: str | None) -> None:
        stored = set()
        for path in Path(checkpoint).glob("model*.safetensors") if checkpoint else ():
            with safe_open(path, "pt") as file:
                stored |= set(file.keys())
        if not stored or stored <= self.model.state_dict().keys():
            return
        saved, info = type(self.model).from_pretrained(checkpoint, dtype=self.model.dtype, output_loading_info=True)
        require(not info["missing_keys"], f"{checkpoint} lacks some of the weights. Resume from an earlier checkpoint.")
        self.model.load_state_dict(saved.state_dict())

    def on_train_begin(self, args: TrainingArguments, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        self._restore(self.checkpoint)

    def on_train_end(self, args: TrainingArguments, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        if args.load_best_model_at_end:
            self._restore(state.best_model_checkpoint)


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
    guard = _guard_of_hybrid_under_adapter(parts["model"])
    if guard is not None:
        guard.will_merge = True
        callbacks = [_KeepGates(guard, checkpoint), *callbacks]
    if not isinstance(parts["model"], PeftModel):
        callbacks = [_ReloadRenamedWeights(parts["model"], checkpoint), *callbacks]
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
    if guard is not None and guard.has_changed:
        trainer.model = trainer.model_wrapped = trainer.model.merge_and_unload()
        if trainer.is_world_process_zero():
            print("An adapter cannot carry this model's changed gates, so it is written merged with its base.")
    trainer.model.config.use_cache = True  # Trainer turns it off for training
    trainer.save_model()
    trainer.save_state()
    if trainer.is_world_process_zero():
        print(f"Wrote {folder}")
