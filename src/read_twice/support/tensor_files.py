"""Safetensors files that say what they are, and notice when they have been damaged."""

import itertools
import json
import os
import zlib
from collections.abc import Collection

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from read_twice.support.files import require_free, staged

FilePath = str | os.PathLike[str]


def damaged_file(path: FilePath, fault: str) -> ValueError:
    return ValueError(f"{path} is damaged: {fault}. Copy it again, or read the text again.")


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    """CRC-32 of the other metadata, and of each tensor's name, type, shape and bytes."""
    fields = {name: value for name, value in metadata.items() if name != "checksum"}
    total = zlib.crc32(json.dumps(fields, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def _separate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory. Only those are copied, since the others may take gigabytes."""
    result = {}
    seen = set()
    for name, given in tensors.items():
        tensor = given.detach().cpu()
        memory = tensor.untyped_storage()
        is_packed = tensor.is_contiguous() and tensor.stride()[-1:] in ((), (1,))  # one entry may have any stride
        is_alone = memory.data_ptr() not in seen and memory.nbytes() == tensor.nbytes and is_packed
        seen.add(memory.data_ptr())
        result[name] = tensor if is_alone else tensor.clone(memory_format=torch.contiguous_format)
    return result


def write_tensors(path: FilePath, tensors: dict[str, Tensor], metadata: dict[str, str], overwrite: bool) -> None:
    """Writes the file whole or not at all, with a checksum among its metadata."""
    if not overwrite:
        require_free(path, "pass `overwrite=True`")
    separate = _separate(tensors)
    with staged(path) as draft:
        save_file(separate, draft, metadata | {"checksum": _checksum(separate, metadata)})


def read_metadata(path: FilePath) -> dict[str, str]:
    if os.path.isdir(path):
        raise IsADirectoryError(f"{path} is a folder; give the file of a saved state.")
    try:
        with safe_open(os.fspath(path), "pt") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a saved state ({error}). Read the text again.") from None


def require_version(path: FilePath, metadata: dict[str, str], known: Collection[int]) -> None:
    if metadata.get("version") not in [str(version) for version in known]:
        raise ValueError(
            f"{path} has format version {metadata.get('version')}, and this release reads up to {max(known)}. "
            "Upgrade read-twice."
        )


def read_tensors(path: FilePath, metadata: dict[str, str], needs_checksum: bool = True) -> dict[str, Tensor]:
    """The tensors of a file whose metadata the caller has read and recognised."""
    with safe_open(os.fspath(path), "pt") as file:
        # Cloned, so that they do not depend on the mapped file staying as it is.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    is_checked = needs_checksum or "checksum" in metadata
    if is_checked and metadata.get("checksum") != _checksum(tensors, metadata):
        raise damaged_file(path, "its contents do not match its checksum")
    return tensors


def numbered_tensors(tensors: dict[str, Tensor], pattern: str) -> list[Tensor]:
    """The tensors whose names are the pattern with 0, 1, 2 and so on, as far as they go."""
    names = itertools.takewhile(tensors.__contains__, map(pattern.format, itertools.count()))
    return [tensors[name] for name in names]
