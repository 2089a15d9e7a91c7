"""What decides a training run's result: its data, model and tokenizer by content, and some of Trainer's arguments."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

# Trainer's arguments on logging, saving, evaluation, uploads, speed and hardware. One that is not known here counts.
HARMLESS = re.compile(
    r"(logging|log|save|eval|hub|trackio|ddp|torch|do|include|gradient_checkpointing|activation_checkpointing)(_\w+)?"
    r"|dataloader_(?!drop_last|in_order)\w+|\w+_full_eval|per_device_eval_batch_size|batch_eval_metrics"
    r"|prediction_loss_only|metric_for_best_model|greater_is_better|load_best_model_at_end|output_dir|report_to"
    r"|run_name|project|disable_tqdm|debug|skip_memory_metrics|push_to_hub|enable_jit_checkpoint|local_rank|use_cpu"
    r"|use_cache|tf32|full_determinism|resume_from_checkpoint|ignore_data_skip|restore_callback_states_from_checkpoint"
)
# Fields of a config that say where and how it was stored.
INCIDENTAL = {
    "_name_or_path",
    "architectures",
    "auto_map",
    "dtype",
    "format_version",
    "transformers_version",
    "use_cache",
}
DIGITS = 16


def decisive_arguments(training: TrainingArguments) -> dict[str, Any]:
    """By flag."""
    fields = training.to_dict()
    accelerator = fields.pop("accelerator_config", None) or {}  # apart, since releases add to it
    fields |= {f"accelerator_config {name}": value for name, value in accelerator.items()}
    return {f"--{name}": value for name, value in fields.items() if not HARMLESS.fullmatch(name)}


def decisive_flags(words: Sequence[str]) -> dict[str, str]:
    """The same choice among Trainer's flags as they were typed, in any order and spelling."""
    flags: dict[str, str] = {}
    name = ""
    for word in words:
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            name = name.replace("-", "_")
            flags[name] = value
        else:
            flags[name] = f"{flags.get(name, '')} {word}".strip()
    return {name: value for name, value in flags.items() if not HARMLESS.fullmatch(name.removeprefix("no_"))}


def config_fields(model: PreTrainedModel) -> dict[str, Any]:
    return {name: value for name, value in model.config.to_dict().items() if name not in INCIDENTAL}


def weights_digest(model: PreTrainedModel) -> str:
    """Of every weight that was loaded. Random ones differ between machines, and a checkpoint replaces them."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters() if model.name_or_path else ():
        if "lora_A" not in name and not parameter.is_meta:
            digest.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()[:DIGITS]


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    content = [sorted(tokenizer.get_vocab().items()), tokenizer.chat_template]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:DIGITS]


def examples_digest(examples: Any) -> str:
    """Of the tokens and labels in their order, so that neither a file's name nor its type plays a part."""
    digest = hashlib.sha256()
    for index in range(len(examples)):
        for name, values in sorted(examples[index].items()):
            column = torch.as_tensor(values, dtype=torch.int64).contiguous()
            digest.update(f"{name}{column.numel()}".encode())
            digest.update(column.numpy().tobytes())
    return digest.hexdigest()[:DIGITS]
