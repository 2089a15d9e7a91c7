"""Makes saved folders and Hub repositories self-contained: code, tokenizer and model card."""

import shutil
import warnings
from pathlib import Path
from typing import Any, ClassVar

from huggingface_hub import ModelCard, file_exists, hf_hub_download, revision_exists
from transformers import AutoTokenizer, PreTrainedModel
from transformers.utils import cached_file

from read_twice.hub.cards import CARD_FILE, new_card, note_origin
from read_twice.hub.remote_code import auto_map, remote_files
from read_twice.support.files import write_text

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
