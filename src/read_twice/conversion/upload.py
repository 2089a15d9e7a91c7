"""Makes saved folders and Hub repositories self-contained: code, tokenizer, and a card that passes the licence on."""

import shutil
import warnings
from pathlib import Path
from typing import Any, ClassVar

from huggingface_hub import ModelCard, ModelCardData, file_exists, hf_hub_download, revision_exists
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file
from yaml import YAMLError

from read_twice.configuration.gated_ssm import ATTENTION_TYPES
from read_twice.conversion.remote_code import auto_map, remote_files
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
{description}.

```python
from transformers import {auto}, AutoTokenizer

model = {auto}.from_pretrained({repo_id!r}, trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained({repo_id!r}, trust_remote_code=True)
inputs = tokenizer("The capital of France is", return_tensors="pt")
print({use})
```

The code in this repository is under Apache-2.0, and needs only transformers and torch. With the `read-twice` package
installed, run `import read_twice` first: that adds native CPU kernels, and makes `trust_remote_code` unnecessary.
"""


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
        )
    )


TOKENIZER_FILE = "tokenizer_config.json"


class Publisher:
    """What our models add to transformers' saving and uploading. A Hub repository's copy of the code has none of it."""

    families: ClassVar[dict[str, dict[str, type]]] = {}  # by model type and Auto class; set by the package root

    def prepare_folder(self, model: PreTrainedModel, folder: Path, is_main_process: bool) -> None:
        """Writes the code of our own classes, even if the model is of a subclass that the user or FSDP made."""
        model_type = model.config.model_type
        if not getattr(model, "_hf_peft_config_loaded", False):
            model.config.auto_map = auto_map(self.families[model_type], model_type)
            if is_main_process:
                for name, source in remote_files(self.families[model_type], model_type).items():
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
        _add_tags(folder / CARD_FILE, [*(model.model_tags or ()), *([tags] if isinstance(tags, str) else tags)])
        # The code was written before transformers noted the times, so it would pass for unchanged.
        return written | {path.name for path in folder.glob(f"*_{model.config.model_type}.py")}


def _add_tags(path: Path, tags: list[str]) -> None:
    card = ModelCard.load(path)
    own = card.data.tags or []
    if not set(tags) <= set(own):
        card.data.tags = list(dict.fromkeys([*own, *tags]))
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
