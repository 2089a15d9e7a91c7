"""Brings what earlier releases stored into today's form, as it is opened. No other module knows an earlier format.

Each function takes a file's contents in memory and returns them upgraded. None writes to the file.
"""

import json

from torch import Tensor

Metadata = dict[str, str]  # of a safetensors file
Tensors = dict[str, Tensor]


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
    """Gives a header to a file from before there was one, from what that file says in its own words."""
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
