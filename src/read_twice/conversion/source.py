"""Reads a checkpoint's files from a folder or the Hub."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file

from read_twice.runtime.pretrained import name_some

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
MAX_JSON_BYTES = 64 * 2**20


class Source:
    """A folder or hub id, with the download options of `from_pretrained`."""

    def __init__(self, name: str, options: dict[str, Any] | None = None) -> None:
        self.name = name
        self.options = {key: value for key, value in (options or {}).items() if key in HUB_OPTIONS}
        if Path(name).is_file():
            raise NotADirectoryError(f"{name} is a file; give the folder that holds config.json and the weights.")
        if name.startswith((".", "/", "~")) and not Path(name).exists():
            raise FileNotFoundError(f"{name} does not exist; give a checkpoint's folder or its hub id.")

    def find(self, filename: str) -> Path | None:
        path = cached_file(self.name, filename, _raise_exceptions_for_missing_entries=False, **self.options)
        return None if path is None else Path(path)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"{path} is larger than {MAX_JSON_BYTES >> 20} MiB, so it is not a real {filename}.")
        try:
            content = json.loads(path.read_bytes(), object_hook=_special_float)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON ({error}). Repair it or download it again.") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
        return content

    def read_tensors(self) -> dict[str, Tensor]:
        for filename in WEIGHT_FILES:
            if (path := self.find(filename)) is not None:
                return _read_weights(path)
            if (index := self.read_json(f"{filename}.index.json")) is not None:
                return self._read_shards(filename, index)
        raise FileNotFoundError(
            f"{self.name} holds no weights: it needs {' or '.join(WEIGHT_FILES)}, whole or sharded."
        )

    def _read_shards(self, filename: str, index: dict[str, Any]) -> dict[str, Tensor]:
        if not isinstance(index.get("weight_map"), dict):
            raise ValueError(f"{filename}.index.json of {self.name} has no `weight_map`. Download it again.")
        tensors: dict[str, Tensor] = {}
        for shard in sorted(set(map(str, index["weight_map"].values()))):
            if Path(shard).name != shard or (path := self.find(shard)) is None:
                raise FileNotFoundError(f"The shard {shard} is not among the files of {self.name}. Download it again.")
            part = _read_weights(path)
            if repeated := part.keys() & tensors.keys():
                raise ValueError(f"Two shards of {self.name} hold {name_some(repeated)}. Remove the stale one.")
            tensors |= part
        return tensors


def _special_float(content: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(content["__float__"]) if content.keys() == {"__float__"} else content


def _read_weights(path: Path) -> dict[str, Tensor]:
    try:
        is_pickle = path.suffix == ".bin"
        tensors = torch.load(path, map_location="cpu", weights_only=True) if is_pickle else load_file(path)
    except pickle.UnpicklingError:
        raise OSError(
            f"{path} is damaged, or holds more than tensors and is not safe to load. Download it again, or save its "
            "`state_dict` alone."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise OSError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error
    if not isinstance(tensors, dict) or not all(isinstance(name, str) for name in tensors):
        raise ValueError(f"{path} must hold one flat dictionary of tensors; save the model's `state_dict`.")
    return tensors
