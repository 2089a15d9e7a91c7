"""Makes a tuned model stop where its answers ended in training."""

from collections.abc import Iterable
from typing import Any

from transformers import GenerationConfig, PreTrainedModel, TrainerCallback, TrainerControl, TrainingArguments


def _listed(tokens: int | Iterable[int] | None) -> list[int]:
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else list(tokens)


def stops_of(model: PreTrainedModel) -> list[int]:
    return _listed(model.generation_config.eos_token_id)


def add_stops(model: PreTrainedModel, tokens: int | Iterable[int] | None) -> None:
    own = stops_of(model)
    if new := sorted(set(_listed(tokens)) - set(own)):
        model.generation_config.eos_token_id = own + new


class SaveStopsCallback(TrainerCallback):
    """PEFT saves no generation config, so this puts one with the model's stops beside the adapter."""

    def on_train_end(self, args: TrainingArguments, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        model = kwargs["model"]
        strategy = getattr(model.generation_config, "prefix_strategy", None)
        fields = {"eos_token_id": stops_of(model), "prefix_strategy": strategy}
        if args.should_save and any(fields.values()):
            GenerationConfig(**{name: value for name, value in fields.items() if value}).save_pretrained(
                args.output_dir
            )
