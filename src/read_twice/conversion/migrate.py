"""Brings what earlier releases stored into today's form, as it is opened.

Each function takes a file's contents in memory and returns them upgraded. None writes to the file. What a file never
recorded cannot be upgraded, so its readers allow for that: `Identity.first_fingerprint`, the fields of a reader's
`Header` that may be None, `claim`'s `newer`, and `tuned_style`.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel, PreTrainedTokenizerBase

from read_twice.conversion import families
from read_twice.conversion.export import COMPUTING_FIELDS, family_fields
from read_twice.conversion.source import Source
from read_twice.modeling_gated_ssm.gates import adapter_gates, recorded_scales, scale_adapter
from read_twice.modeling_gated_ssm.scaling import find_gates, has_gates, set_scales
from read_twice.runtime.fingerprint import fingerprint
from read_twice.runtime.layer_states import KeyValues, LayerState, NoState, ParallelState, SSMState
from read_twice.runtime.pretrained import EARLIER_SETTINGS
from read_twice.runtime.signature import ANOTHER_MODEL
from read_twice.runtime.snapshot import UNKNOWN, History, Snapshot
from read_twice.runtime.state_file import structure_metadata
from read_twice.support.checks import require
from read_twice.support.tensor_files import FilePath, damaged_file, numbered_tensors
from read_twice.text.files import digest_of
from read_twice.text.kinds import KINDS, kind_of, suffix_of

Metadata = dict[str, str]  # of a safetensors file
Tensors = dict[str, Tensor]


# Checkpoints


def upgrade_config(fields: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 to 3 have two fields for a selection inside `generate`. Only where set are they in a fingerprint."""
    retired = ("selection_heads", "prompt_format")
    return {name: value for name, value in fields.items() if value is not None or name not in retired}


# Adapters. Earlier ones kept a record of a decay scale, or of whether a JRT left-pads, in a module of their own.


def upgrade_adapter(model: PreTrainedModel, tensors: Tensors) -> None:
    """Called as PEFT loads these tensors into one of our models. The adapter gets scaled gates of its own."""
    values = _take_record(tensors)
    if values is None:
        return
    for adapter, config in model.peft_config.items():
        if not _drop_settings_module(config):
            continue
        if not (has_gates(model) and find_gates(model).go_with_adapters):
            _apply_to_base(model, values)
        elif not adapter_gates(model.base_model, adapter):  # trained ones were saved scaled
            own = recorded_scales(model.config)
            scale_adapter(model, adapter, _as_scales(values, own) / own)


@contextmanager
def settings_moved_to_base(model: PreTrainedModel, config: Any) -> Iterator[None]:
    """Inside this, PEFT may load the adapter with this config onto any model, which takes any record as its own."""

    def apply_record(_: Any, tensors: Tensors, *__: Any) -> None:
        if (values := _take_record(tensors)) is not None:
            _apply_to_base(model, values)

    _drop_settings_module(config)
    with model.register_load_state_dict_pre_hook(apply_record):
        yield


def require_resumable(checkpoint: str) -> None:
    """A run whose adapter has a record held other tensors than today's would."""
    config = Source(checkpoint).read_json("adapter_config.json") or {}
    require(
        EARLIER_SETTINGS not in (config.get("modules_to_save") or ()),
        f"{checkpoint} keeps a decay scale or left padding in an earlier format, so its run cannot be resumed. To "
        "train that adapter further, name it as the model, with a new --output_dir and without --decay-scale.",
    )


def _drop_settings_module(config: Any) -> bool:
    """Takes it out of a PEFT config, and says whether it was there."""
    names = getattr(config, "modules_to_save", None) or []
    if EARLIER_SETTINGS in names:
        config.modules_to_save = [name for name in names if name != EARLIER_SETTINGS] or None
    return EARLIER_SETTINGS in names


def _take_record(tensors: Tensors) -> Tensor | None:
    """Removes the record, which is the bits of float64 numbers, and returns those after its version."""
    name = next((name for name in tensors if name.endswith(f"{EARLIER_SETTINGS}.record")), None)
    return None if name is None else tensors.pop(name).cpu().view(torch.float64)[1:]


def _as_scales(values: Tensor, like: Tensor) -> Tensor:
    require(values.numel() == like.numel(), "This adapter was saved for another model; check its base.")
    return values.view_as(like)


def _apply_to_base(model: PreTrainedModel, values: Tensor) -> None:
    if has_gates(model):
        gates = find_gates(model)
        set_scales(gates, _as_scales(values, gates.recorded_scales()))
    else:
        model.generation_config.prefix_strategy = "left_pad" if values[0] else "none"


# Saved states


def upgrade_state(metadata: Metadata, tensors: Tensors) -> Metadata:
    """Version 1 does not name each layer's kind of state, but its tensors tell the kinds apart."""
    if metadata["version"] != "1":
        return metadata
    kinds = []
    for layer, size in enumerate(json.loads(metadata["state_sizes"])):
        if metadata["model_type"] == "gated_ssm":
            kinds.append("ssm")
        elif size == 2:
            kinds.append("linear" if tensors[f"layers.{layer}.1"].dim() == 3 else "window")
        else:
            kinds.append("conv" if size == 1 else "hybrid")
    return metadata | {"state_kinds": json.dumps(kinds)}


# A reader's files


def upgrade_reader_header(metadata: Metadata) -> Metadata:
    """A file from before there was a header gets one, from what it says in its own words."""
    if "reader" in metadata and metadata["format"] == "read-twice-skim":
        # The weights only bore on the keys of a converted model's heads, which `upgrade_index` drops.
        return metadata | {"reader": json.dumps(json.loads(metadata["reader"]) | {"fingerprint": None})}
    if "reader" in metadata:
        return metadata
    header = {}
    if metadata["format"] == "read-twice-skim":
        header = {"system": json.loads(metadata["system"])}
    elif metadata["format"] == "read-twice-hybrid-state":
        header = {
            "model_type": metadata["model_type"],
            "fingerprint": metadata["fingerprint"],
            "tokenizer": metadata["vocabulary"],
            "system": json.loads(metadata["system"]),
            "documents": json.loads(metadata["documents"]),
        }
    return metadata | {"reader": json.dumps({"version": 1} | header)}


def upgrade_shelf(path: FilePath, metadata: Metadata) -> Metadata:
    """Up to version 2, a header has resolved paths, or none. The names still say what the user gave."""
    header = dict(json.loads(metadata["reader"]))
    if header.get("version", 2) not in (1, 2):
        return metadata
    home = Path(path).resolve().parent
    if header.get("shelf") is not None:
        header["shelf"] = _shelf_by_names(home, *header["shelf"])
    elif "names" in metadata:
        header["shelf"] = [[[name, _origin_by_name(home, name)] for name in json.loads(metadata["names"])], [], []]
    return metadata | {"reader": json.dumps(header | {"version": 3, "home": str(home)})}


def _origin_by_name(home: Path, name: str) -> list[Any] | None:
    """Without a digest, so the file is read again."""
    place = next((folder / name for folder in (home, Path.cwd()) if os.path.isfile(folder / name)), None)
    if name.isdecimal() or (place is None and suffix_of(name) not in KINDS):
        return None
    return [str(place or home / name), "", "utf-8-sig", not os.path.isabs(name)]


def _shelf_by_names(home: Path, entries: list[Any], folders: list[Any], removed: list[str]) -> list[Any]:
    """Relative names count from the file's folder, if the user works there or a document lies there unchanged."""

    def lies_there(name: str, digest: str) -> bool:
        return os.path.isfile(home / name) and digest_of((home / name).read_bytes()) == digest

    files = [(name, origin) for name, origin in entries if origin]
    is_project = home == Path.cwd() or any(lies_there(name, own[1]) for name, own in files if not os.path.isabs(name))

    def origin(name: str, resolved: str, digest: str, encoding: str) -> list[Any]:
        is_followed = (is_project or os.path.isabs(name)) and os.path.exists(home / name)
        return [str(home / name) if is_followed else resolved, digest, encoding, not os.path.isabs(name)]

    places = [[name, origin(name, resolved, "", encoding)] for resolved, name, encoding in folders]
    for (resolved, _, _), (_, place) in zip(folders, places, strict=True):
        removed += [place[0] + file[len(resolved) :] for file in removed if Path(file).is_relative_to(resolved)]
    return [[[name, own and origin(name, *own)] for name, own in entries], places, sorted(set(removed))]


def upgrade_hybrid_state(
    path: FilePath, metadata: Metadata, tensors: Tensors, model: PreTrainedModel
) -> tuple[Metadata, Tensors]:
    """The cache of transformers' class for a hybrid, as that of ours with the same weights. Any other file is kept."""
    header = json.loads(metadata["reader"])
    family = getattr(model.config, "family", None)
    if metadata["format"] != "read-twice-hybrid-state" or family is None or header.get("model_type") != family:
        return metadata, tensors
    backbone = model.get_decoder()
    fields = family_fields(model.config)
    written_with = families.translate(fields | json.loads(metadata["config"])).config
    compared = (name for name in COMPUTING_FIELDS if name != "window_dtype")
    require(all(getattr(written_with, name) == getattr(model.config, name) for name in compared), ANOTHER_MODEL)
    require(header["fingerprint"] == fingerprint(_as_transformers_holds_it(backbone, fields)), ANOTHER_MODEL)

    try:
        states = tuple(_our_layer_state(backbone, index, tensors) for index in range(len(backbone.layers)))
    except (KeyError, IndexError, RuntimeError):
        raise damaged_file(path, "its tensors do not fit the model's layers") from None
    length = torch.tensor([int(metadata["length"])])
    unknown = torch.tensor([UNKNOWN])
    last_hidden = torch.zeros(1, model.config.hidden_size)  # never used: the text's last tokens are still to be read
    snapshot = Snapshot(states, length, length * 0, last_hidden, History(length, length, unknown, unknown))
    header |= {"model_type": model.config.model_type, "fingerprint": fingerprint(backbone)}
    return metadata | structure_metadata(snapshot) | {"reader": json.dumps(header)}, snapshot.named_tensors()


def _as_transformers_holds_it(backbone: PreTrainedModel, fields: dict[str, Any]) -> PreTrainedModel:
    """The same weights and adapters, in the order that gave the earlier fingerprint. It is not fit to be run."""
    name_of = families.FAMILIES[fields["model_type"]].name_of
    with torch.device("meta"):
        stock = AutoModel.from_config(families.transformers_config(fields))
    for name, module in backbone.named_modules():
        is_adapted = hasattr(module, "base_layer")
        if is_adapted:
            stock.set_submodule(name_of(f"{name}.").removesuffix("."), module)
    own = {name_of(name): weight for name, weight in backbone.named_parameters()}
    for name, weight in list(stock.named_parameters()):
        if weight.is_meta:
            holder, _, last = name.rpartition(".")
            setattr(stock.get_submodule(holder), last, own.get(name, nn.Parameter(torch.empty(0))))
    return stock


def _our_layer_state(backbone: PreTrainedModel, index: int, tensors: Tensors) -> LayerState:
    config = backbone.config
    kind = config.layer_types[index]
    if kind == "mlp":
        return NoState()
    if kind != "full_attention":
        inputs = tensors[f"layers.{index}.conv"].float().mT  # [1, kernel, channels], of which the oldest is spent
        matrix = tensors[f"layers.{index}.recurrent"].float()
        recurrent = SSMState(inputs[:, 1:].contiguous(), (matrix if kind == "gated_delta" else matrix.mT).contiguous())
        if kind != "parallel":
            return recurrent
    keys = tensors[f"layers.{index}.keys"].float() / config.family_config.get("key_multiplier", 1.0)
    dtype = getattr(torch, config.window_dtype or "float32")
    attention = KeyValues(*(part.transpose(1, 2).to(dtype) for part in (keys, tensors[f"layers.{index}.values"])))
    return ParallelState(recurrent, attention) if kind == "parallel" else attention


def upgrade_index(
    path: FilePath, metadata: Metadata, tensors: Tensors, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> tuple[Metadata, Tensors]:
    """Up to version 4, a converted model's heads scored passages. The default embedder takes their place."""
    version = int(metadata["version"])
    if version < 3:
        _require_first_index_fits(path, metadata, model, tokenizer)
    try:
        if version < 3:
            ids = numbered_tensors(tensors, "{}.ids")
            units = numbered_tensors(tensors, "{}.sentences")
            sizes = torch.tensor([[len(own), len(cut)] for own, cut in zip(ids, units, strict=True)])
            tensors = {"ids": torch.cat(ids), "units": torch.cat(units), "sizes": sizes}
            defaults = {"pages": [[]] * len(ids), "slots": model.config.slots, "scorers": {"heads": None}}
            metadata = {name: json.dumps(value) for name, value in defaults.items()} | metadata
        if version < 4:
            metadata = metadata | {"titles": json.dumps([0] * len(tensors["sizes"]))}
        metadata = {"kinds": json.dumps([*map(kind_of, json.loads(metadata["names"]))])} | metadata
        scorers = dict(json.loads(metadata["scorers"]))
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise damaged_file(path, "its index cannot be read") from None
    if "heads" in scorers:
        metadata = metadata | {"scorers": json.dumps({"embedder": scorers.get("embedder", "auto")})}
    return metadata, tensors


def _require_first_index_fits(
    path: FilePath, metadata: Metadata, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Versions 1 and 2 have one hash of the weights, the vocabulary, and means that lie in the model's files."""
    digest = None
    if getattr(model.config, "selection_heads", None):
        name = model.name_or_path
        while adapter := Source(name).read_json("adapter_config.json"):
            beside = Path(name).resolve().parent / adapter["base_model_name_or_path"]
            name = str(beside) if beside.is_dir() else adapter["base_model_name_or_path"]
        means = Source(name).read_tensors().get("model.skimmer.key_mean", torch.empty(0))
        hashed = [
            fingerprint(model.get_decoder()),
            means.to(model.dtype).float().flatten().tolist(),
            sorted(tokenizer.get_vocab().items()),
        ]
        digest = hashlib.sha256(json.dumps(hashed).encode()).hexdigest()[:32]
    require(
        metadata.get("fingerprint") == digest,
        f"{path} was written by another model: the fingerprint of the config, weights (and their dtype), active "
        "adapters and tokenizer differs. Load the model that wrote it, or read the text again.",
    )
