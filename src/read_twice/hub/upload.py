"""Makes saved folders and Hub repositories self-contained: code, tokenizer and model card."""

import os
import shutil
import warnings
from pathlib import Path
from typing import Any, ClassVar

from huggingface_hub import ModelCard, file_exists, hf_hub_download, revision_exists
from transformers import AutoTokenizer, PreTrainedModel
from transformers.utils import cached_file

from read_twice.hub.cards import CARD_FILE, new_card, note_origin
from read_twice.hub.remote_code import PACKAGE, auto_map, remote_files
from read_twice.support.files import write_text

TOKENIZER_FILE = "tokenizer_config.json"


class SelfContained(PreTrainedModel):
    """Saving and uploading."""

    families: ClassVar[dict[str, dict[str, type]]] = {}  # by model type and Auto class; set by the package root

    def _auto_classes(self) -> dict[str, type]:
        """Our own classes, even if the model is of a subclass that the user or FSDP made."""
        return self.families[self.config.model_type]

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """As in transformers, plus the modelling code, so that the folder loads where this package is absent.

        Args:
            save_directory: the folder.
            *args: as in transformers.
            **kwargs: transformers' options, such as `push_to_hub`.
        """
        folder = Path(save_directory)
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file; give a folder to save the model in.")
        is_original = __name__.startswith(f"{PACKAGE}.")  # the generated copy is saved by transformers itself
        if is_original and not getattr(self, "_hf_peft_config_loaded", False):
            self.config.auto_map = auto_map(self._auto_classes(), self.config.model_type)
            if args[0] if args else kwargs.get("is_main_process", True):
                self._write_code(folder)
        note_origin(self.config, self.name_or_path)
        super().save_pretrained(save_directory, *args, **kwargs)

    def _write_code(self, folder: Path) -> None:
        for name, source in remote_files(self._auto_classes(), self.config.model_type).items():
            write_text(folder / name, source)

    def push_to_hub(self, repo_id: str, *args: Any, tokenizer: Any = None, **kwargs: Any) -> Any:
        """Uploads the weights, code, generation config, a tokenizer and a model card in one commit.

        Args:
            repo_id: the repository, as "owner/name". A card that it, or the branch `revision`, already has is kept.
            *args: as in transformers.
            tokenizer: by default the one that the model was loaded beside, unless the repository has one.
            **kwargs: transformers' options, such as `private` and `token`.
        """
        self.__dict__["_to_push"] = tokenizer, kwargs.get("tags") or []
        try:
            return super().push_to_hub(repo_id, *args, **kwargs)
        finally:
            del self.__dict__["_to_push"]

    def _upload_modified_files(
        self, working_dir: str, repo_id: str, files_timestamps: dict[str, float], **kwargs: Any
    ) -> Any:
        """Both `push_to_hub` and `save_pretrained(push_to_hub=True)` end here."""
        folder, token, revision = Path(working_dir), kwargs.get("token"), kwargs.get("revision")
        if revision is not None and not revision_exists(repo_id, revision, token=token):
            revision = None  # a new branch starts as a copy of the main one

        def in_repository(filename: str) -> bool:
            return file_exists(repo_id, filename, revision=revision, token=token)

        tokenizer, tags = self.__dict__.get("_to_push", (None, []))
        if tokenizer is None and not in_repository(TOKENIZER_FILE):
            tokenizer = find_tokenizer(folder, self.name_or_path, self.config.tokenizer_id)
        written = {Path(path).name for path in tokenizer.save_pretrained(folder)} if tokenizer is not None else set()
        # transformers has written the main branch's card, or an empty one.
        if in_repository(CARD_FILE):
            shutil.copyfile(hf_hub_download(repo_id, CARD_FILE, revision=revision, token=token), folder / CARD_FILE)
        else:
            new_card(self, repo_id, token).save(folder / CARD_FILE)
        _add_tags(folder / CARD_FILE, [*(self.model_tags or ()), *([tags] if isinstance(tags, str) else tags)])
        # The code was written before transformers noted the times, so it would pass for unchanged.
        code = {name for name in files_timestamps if name.endswith(f"_{self.config.model_type}.py")}
        unchanged = {name: time for name, time in files_timestamps.items() if name not in written | code}
        return super()._upload_modified_files(working_dir, repo_id, unchanged, **kwargs)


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
