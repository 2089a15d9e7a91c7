"""Chooses how a model is shown its tools, where the user has not said."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.configuration.gated_ssm import is_hybrid
from read_twice.support import settings
from read_twice.tools.own_template import has_own_template
from read_twice.tools.prompts import STYLES, TEMPLATE, tuned_style
from read_twice.training import resuming

RECORDS = {settings.NAME: ("prompting", "style"), resuming.NAME: ("settings", "--style")}  # where each file names it


def recorded_style(folder: str | Path) -> str | None:
    """That of the evaluation, the study's arm or the `tools sft` run in a folder."""
    for name, (section, field) in RECORDS.items():
        path = Path(folder) / name
        fields: Any = settings.read_settings(path).get(section) if path.is_file() else None
        if isinstance(fields, dict) and fields.get(field) in STYLES:
            return fields[field]
    return None


def recorded_repeats(folder: Path) -> int | None:
    """Those of the evaluation in a folder."""
    path = folder / settings.NAME
    return settings.read_settings(path).get("prompting", {}).get("repeats") if path.is_file() else None


def default_style(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, source: str, otherwise: str = STYLES[0]
) -> str:
    """The one that the model was tuned in. Otherwise a hybrid of transformers' gets its own template.

    Any other model gets `otherwise`, so that its figures stay comparable. `source` is the folder or hub id that the
    model came from.
    """
    is_of_a_study = Path(source).name == "model"  # whose arm's folder has the record
    tuned_in = recorded_style(source) or (recorded_style(Path(source).parent) if is_of_a_study else None)
    if tuned_in is None and (tuned := tuned_style(tokenizer)):
        tuned_in = tuned.style
    return tuned_in or (TEMPLATE if is_hybrid(model.config) and has_own_template(tokenizer) else otherwise)
