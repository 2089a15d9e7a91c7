"""Lets a training command resume only the run that it started.

training_run.json, in the folder and in each checkpoint, has a `version`, the `settings` by flag, the model's `config`,
and in `content` SHA-256 prefixes of its examples, its tokenizer and the weights that were loaded.
"""

import hashlib
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainingArguments,
)

from read_twice.support.checks import require
from read_twice.support.files import require_free
from read_twice.support.settings import differences, read_settings, write_json


def is_whole(folder: Path) -> bool:
    """Trainer writes its state last, so a checkpoint whose state parses was not cut short."""
    try:
        json.loads((folder / "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return False
    return True


def last_whole_checkpoint(folder: Path) -> str | None:
    numbered = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    newest_first = sorted(numbered, key=lambda path: -int(path.name.partition("-")[2]))
    return next((str(path) for path in newest_first if is_whole(path)), None)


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
    "custom_code",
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


NAME = "training_run.json"
VERSION = 1
SECTIONS = ("settings", "config", "content")
MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "config.json", "adapter_config.json", "tokenizer*.json")
STEPS = "--max_steps"
EPOCHS = "--num_train_epochs"

Record = dict[str, Any]


def checkpoint_to_resume(training: TrainingArguments, flags: Mapping[str, Any], resume: bool) -> str | None:
    """Also checks all that can be known before anything is loaded: the settings, and that no other work is lost."""
    folder = Path(training.output_dir)
    checkpoint = training.resume_from_checkpoint or None
    if checkpoint:
        require(
            is_whole(Path(checkpoint)),
            f"{checkpoint} is no whole checkpoint. Name a checkpoint-N folder, or pass --resume for the last one.",
        )
        is_own = folder.resolve() in (Path(checkpoint).resolve(), Path(checkpoint).resolve().parent)
        require(
            is_own or (folder / NAME).exists() or not (_holds_model(folder) or last_whole_checkpoint(folder)),
            f"{folder} holds another run or model than that of {checkpoint}. Choose another --output_dir.",
        )
    elif resume:
        checkpoint = last_whole_checkpoint(folder)
        require(
            checkpoint or not _holds_model(folder),
            f"{folder} holds a model but no checkpoint to resume from. Choose another --output_dir.",
        )
    else:
        can_resume = last_whole_checkpoint(folder) or not _holds_model(folder)
        require_free(folder, "pass --resume to continue the run in it" if can_resume else "empty it")
    for path in _records(folder, checkpoint):
        _require_same(path, {"settings": _settings(training, flags)})
    return checkpoint


def recorded_settings(checkpoint: str) -> Mapping[str, Any]:
    """Those of the run that wrote the checkpoint. A run without a record has none."""
    own = _records(Path(checkpoint).parent, checkpoint)
    return _read(own[0])["settings"] if own else {}


class Recorder(TrainerCallback):
    """Keeps the run's record in its folder and in each checkpoint. Until the first of those, nothing is written."""

    def __init__(
        self,
        training: TrainingArguments,
        flags: Mapping[str, Any],
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        examples: Any,
    ) -> None:
        self.folder = Path(training.output_dir)
        self.tokenizer = tokenizer
        self.speaks = training.should_log
        content = {
            "data": getattr(examples, "digest", None) or examples_digest(examples),
            "tokenizer": tokenizer_digest(tokenizer),
            "model": weights_digest(model),
        }
        sections = {"settings": _settings(training, flags), "config": _plain(config_fields(model)), "content": content}
        self.record: Record = {"version": VERSION} | sections

    def require_same_run(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        for path in _records(self.folder, checkpoint):
            _require_same(path, self.record)
        own = _records(Path(checkpoint).parent, checkpoint)
        if not own:
            self._require_same_vocabulary(Path(checkpoint))
            self._warn(f"{checkpoint} has no {NAME}, so its data and settings cannot be checked against these.")
        elif _is_longer(_read(own[0])["settings"], self.record["settings"]):
            self._warn("The run is now longer than it was planned, so the learning rate moves to the longer schedule.")

    def _require_same_vocabulary(self, checkpoint: Path) -> None:
        """All that a run without a record shows of its data. Another vocabulary would make its weights meaningless."""
        if (checkpoint / "tokenizer_config.json").exists():
            require(
                AutoTokenizer.from_pretrained(checkpoint).get_vocab() == self.tokenizer.get_vocab(),
                f"{checkpoint} was trained with another tokenizer. Restore the data and the tokenizer's flags, or "
                "choose another --output_dir.",
            )

    def _warn(self, message: str) -> None:
        if self.speaks:
            warnings.warn(message, stacklevel=3)

    def on_save(self, args: TrainingArguments, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        if args.should_save:
            write_json(self.folder / f"checkpoint-{state.global_step}" / NAME, self.record)
            write_json(self.folder / NAME, self.record)

    def on_train_end(self, args: TrainingArguments, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        if args.should_save:
            write_json(self.folder / NAME, self.record)


def _plain(content: Any) -> Any:
    return json.loads(json.dumps(content, default=str))


def _settings(training: TrainingArguments, flags: Mapping[str, Any]) -> dict[str, Any]:
    return _plain({**flags, **decisive_arguments(training), "the number of processes": training.world_size})


def _holds_model(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in MODEL_FILES)


def _records(folder: Path, checkpoint: str | None) -> list[Path]:
    """Those of the run that is continued, and of the folder that will be written."""
    if checkpoint is None:
        return []
    own = [path for place in (Path(checkpoint), Path(checkpoint).parent) if (path := place / NAME).exists()]
    return list(dict.fromkeys(own[:1] + [path for path in [folder / NAME] if path.exists()]))


def _read(path: Path) -> Record:
    record = read_settings(path)
    require(
        record.get("version") == VERSION,
        f"{path} has format version {record.get('version')}, and this read-twice reads {VERSION}. Upgrade it.",
    )
    is_sound = all(isinstance(record.get(section), dict) for section in SECTIONS)
    require(is_sound, f"{path} is damaged. Remove it to resume without a check of the data and settings.")
    return record


def _is_longer(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether the run was lengthened, in the unit that it was planned in. A decay schedule cannot be stretched."""
    unit, other = (STEPS, EPOCHS) if before.get(STEPS, -1) > 0 else (EPOCHS, STEPS)
    return now[unit] > before.get(unit, 0) and now[other] == before.get(other) and not now.get("--decay-schedule")


def _require_same(path: Path, record: Record) -> None:
    """A setting that only one of two releases knows is not compared."""
    recorded = _read(path)
    changes = []
    for section in (section for section in SECTIONS if section in record):
        before = recorded[section]
        now = record[section]
        names = [name for name in now if name in before]
        if section == "settings" and _is_longer(before, now):
            names = [name for name in names if name not in (STEPS, EPOCHS)]
        if section == "content":
            changes += [f"the {name} differs" for name in names if before[name] != now[name]]
        else:
            changes += differences({name: before[name] for name in names}, {name: now[name] for name in names})
    require(
        not changes,
        f"{path.parent} is of another run ({'; '.join(changes)}). Restore what changed. To train that model further "
        "in another way, name its folder as the model, with a new --output_dir and without resuming.",
    )
