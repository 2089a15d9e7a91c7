"""Lets a training command resume only the run that it started. See docs/checkpoints.md for the record."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
from read_twice.training.checkpoints import is_whole, last_whole_checkpoint
from read_twice.training.provenance import (
    config_fields,
    decisive_arguments,
    examples_digest,
    tokenizer_digest,
    weights_digest,
)

NAME, VERSION = "training_run.json", 1
SECTIONS = ("settings", "config", "content")
MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "config.json", "adapter_config.json", "tokenizer*.json")
STEPS, EPOCHS = "--max_steps", "--num_train_epochs"

Record = dict[str, Any]


def checkpoint_to_resume(training: TrainingArguments, flags: Mapping[str, Any], resume: bool) -> str | None:
    """Also checks all that can be known before anything is loaded: the settings, and that no other work is lost."""
    folder, checkpoint = Path(training.output_dir), training.resume_from_checkpoint or None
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
        self.folder, self.tokenizer, self.speaks = Path(training.output_dir), tokenizer, training.should_log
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
    recorded, changes = _read(path), []
    for section in (section for section in SECTIONS if section in record):
        before, now = recorded[section], record[section]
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
