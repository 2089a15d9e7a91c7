"""Makes saved folders and Hub repositories self-contained: code, tokenizer, and a card that passes the licence on."""

import re
import shutil
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData, file_exists, hf_hub_download, revision_exists
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file
from yaml import YAMLError

from read_twice.configuration.gated_ssm import ATTENTION_TYPES
from read_twice.conversion.custom_code import check_before_training, class_to_load, code_to_save, start_new_weights
from read_twice.modeling_gated_ssm.gates import SCALE_TAG, described_scale
from read_twice.support.files import write_text

CARD_FILE = "README.md"
NO_NAME = "None"  # of a model that transformers made from a state dict
LICENCE_FIELDS = ("license", "license_name", "license_link")
NOT_THE_PAPERS = "It is not the architecture of [Just Read Twice](https://arxiv.org/abs/2407.05483), whose idea it uses"
DESCRIPTIONS = {
    "jrt": "It has the JRT-RNN architecture of [Just Read Twice](https://arxiv.org/abs/2407.05483)",
    "based": "It has the [Based](https://arxiv.org/abs/2402.18668) architecture",
    "gated_ssm": "It has the Mamba-2 architecture, with the gate control of [this study](https://arxiv.org/abs/2609.16540)",
    "gated hybrid": "It is a hybrid with recurrent layers, under the gate control of [this study](https://arxiv.org/abs/2609.16540)",
    "hybrid": "It is a distilled Transformer. Each layer attends only to a window of tokens, and some add linear "
    f"attention\nfor what lies before it, so it recalls less of a long text than the original. {NOT_THE_PAPERS}",
    "converted": f"It is a Transformer on other kernels, and computes what the original does. {NOT_THE_PAPERS}",
}
CLASSIFIER_TASKS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
}
CARD = """\
---
{data}
---

# {name}

A {kind} of {parameters:,} parameters{memory}{origin}.
{description}.{scale}

```python
from transformers import {auto}, AutoTokenizer

model = {auto}.from_pretrained({repo_id!r}, trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained({repo_id!r}, trust_remote_code=True)
inputs = tokenizer("The capital of France is", return_tensors="pt")
print({use})
```

{needs}
"""
STOCK_CODE = """\
The code in this repository is under Apache-2.0, and needs only transformers and torch. With the `read-twice` package
installed, run `import read_twice` first: that adds native CPU kernels, and makes `trust_remote_code` unnecessary."""
CUSTOM_CODE = (
    "Its author has changed that architecture. The changes are in this repository, and need `pip install read-twice`."
)
SCALE_SENTENCE = re.compile(r"\nIts decay scale is [^\n]*")


def note_origin(config: PreTrainedConfig, source: str) -> None:
    """Keeps in the config what a folder or hub id says of its weights, so that a card can say it after many saves."""
    known = _recorded_origin(config)
    if source and Path(source).is_dir():
        known = known | _card_fields(Path(source) / CARD_FILE)
    elif source != NO_NAME and _is_hub_id(source):
        known = known | {"base_model": source}
    if known:
        config.model_origin = known


def _recorded_origin(config: PreTrainedConfig) -> dict[str, str]:
    return {name: value for name, value in (getattr(config, "model_origin", None) or {}).items() if value != NO_NAME}


def _is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def _card_fields(path: Path) -> dict[str, str]:
    """A missing or damaged card says nothing."""
    try:
        data = ModelCard(path.read_text("utf-8-sig"), ignore_metadata_errors=True).data.to_dict()
    except (OSError, ValueError, YAMLError):
        return {}
    singles = {name: v[0] if isinstance(v, list) and len(v) == 1 else v for name, v in data.items()}
    return {name: singles[name] for name in ("base_model", *LICENCE_FIELDS) if isinstance(singles.get(name), str)}


def _origin_fields(config: PreTrainedConfig, repo_id: str, token: Any) -> dict[str, str]:
    """The Hub refuses a card whose `base_model` it does not have, so that is looked up."""
    fields = _recorded_origin(config)
    base = fields.pop("base_model", repo_id)
    theirs = {}
    if base == repo_id:
        return fields
    try:
        theirs = _card_fields(Path(hf_hub_download(base, CARD_FILE, token=token)))
    except EntryNotFoundError:
        pass
    except (HfHubHTTPError, HFValidationError):
        return fields
    if "license" in theirs:
        fields = {name: theirs[name] for name in LICENCE_FIELDS if name in theirs}
    if "://" not in fields.get("license_link", "://"):  # a file of that repository
        fields["license_link"] = f"https://huggingface.co/{base}/blob/main/{fields['license_link']}"
    return fields | {"base_model": base}


def _description(config: PreTrainedConfig) -> str:
    if config.model_type != "jrt":
        is_mamba2 = set(config.layer_types) == {"linear_attention"}
        return DESCRIPTIONS["gated_ssm" if is_mamba2 else "gated hybrid"]
    if "hybrid_attention" in config.layer_types:
        return DESCRIPTIONS["hybrid"]
    if hasattr(config, "max_position_embeddings"):
        return DESCRIPTIONS["converted"]
    return DESCRIPTIONS["jrt" if config.has_encoder else "based"]


def _scale_sentence(config: PreTrainedConfig) -> str:
    scale = described_scale(config)
    return "" if scale is None else f"\nIts decay scale is {scale}: the weights' forget gates are raised to that power."


def new_card(model: PreTrainedModel, repo_id: str, token: Any) -> ModelCard:
    task = CLASSIFIER_TASKS.get(model.loss_type)
    origin = _origin_fields(model.config, repo_id, token)
    tags = ["read-twice", model.config.model_type, "custom_code"]
    base = origin.get("base_model")
    fields: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": task or "text-generation", **origin}
    writes = "tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0])"
    return ModelCard(
        CARD.format(
            data=ModelCardData(tags=tags, **fields).to_yaml(),
            kind="classifier" if task else "language model",
            auto=f"AutoModel{model.loss_type}" if task else "AutoModelForCausalLM",
            use="model(**inputs).logits" if task else writes,
            name=repo_id.rpartition("/")[2],
            repo_id=repo_id,
            parameters=model.num_parameters(),
            origin=f", made from [{base}](https://huggingface.co/{base})" if base else "",
            memory="" if set(ATTENTION_TYPES) & set(model.config.layer_types) else " that runs in constant memory",
            description=_description(model.config),
            scale=_scale_sentence(model.config),
            needs=CUSTOM_CODE if model.config.custom_code else STOCK_CODE,
        )
    )


TOKENIZER_FILE = "tokenizer_config.json"


class Publisher:
    """What our models add to transformers' saving, loading and uploading. A saved folder's code has none of it."""

    check_before_training = staticmethod(check_before_training)
    class_to_load = staticmethod(class_to_load)
    start_new_weights = staticmethod(start_new_weights)

    def prepare_folder(self, model: PreTrainedModel, folder: Path, is_main_process: bool) -> None:
        """Writes the code that runs the model, or refuses before anything is written."""
        if not getattr(model, "_hf_peft_config_loaded", False):
            files, fields = code_to_save(model)
            model.config.update(fields)
            for name, source in files.items() if is_main_process else ():
                write_text(folder / name, source)
        note_origin(model.config, model.name_or_path)

    def complete_upload(
        self, model: PreTrainedModel, folder: Path, repo_id: str, options: dict[str, Any], tokenizer: Any, tags: Any
    ) -> set[str]:
        """Adds a tokenizer and a card to the folder. Returns the names of the files that must be uploaded."""
        token = options.get("token")
        revision = options.get("revision")
        if revision is not None and not revision_exists(repo_id, revision, token=token):
            revision = None  # a new branch starts as a copy of the main one

        def in_repository(filename: str) -> bool:
            return file_exists(repo_id, filename, revision=revision, token=token)

        if tokenizer is None and not in_repository(TOKENIZER_FILE):
            tokenizer = find_tokenizer(folder, model.name_or_path, model.config.tokenizer_id)
        written = {Path(path).name for path in tokenizer.save_pretrained(folder)} if tokenizer is not None else set()
        # transformers has written the main branch's card, or an empty one.
        if in_repository(CARD_FILE):
            shutil.copyfile(hf_hub_download(repo_id, CARD_FILE, revision=revision, token=token), folder / CARD_FILE)
        else:
            new_card(model, repo_id, token).save(folder / CARD_FILE)
        all_tags = [*(model.model_tags or ()), *([tags] if isinstance(tags, str) else tags)]
        _update_card(folder / CARD_FILE, all_tags, model.config)
        # The code was written before transformers noted the times, so it would pass for unchanged.
        return written | {path.name for path in folder.glob(f"*_{model.config.model_type}.py")}


def _update_card(path: Path, tags: list[str], config: PreTrainedConfig) -> None:
    """Adds tags, and replaces what an earlier upload said of the decay scale. A card that is right stays as it is."""
    card = ModelCard.load(path)
    own = card.data.tags or []
    wanted = list(dict.fromkeys([*(tag for tag in own if tag in tags or not tag.startswith(SCALE_TAG)), *tags]))
    if wanted != own:
        card.data.tags = wanted
        card.text = SCALE_SENTENCE.sub(_scale_sentence(config), card.text)
        card.save(path)


def find_tokenizer(folder: Path, origin: str, tokenizer_id: str | None) -> Any:
    for source in filter(None, (str(folder), origin, tokenizer_id)):
        try:
            if source == tokenizer_id or cached_file(source, TOKENIZER_FILE):
                return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except OSError:
            continue
    warnings.warn("No tokenizer was found to upload; pass `tokenizer=` to `push_to_hub`.", stacklevel=2)
    return None
