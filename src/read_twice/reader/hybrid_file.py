"""The file of what a `Reader` keeps for one of transformers' hybrids; docs/checkpoints.md describes it."""

import json
from typing import NamedTuple

from read_twice.reader.loose_end import PendingTokens
from read_twice.state.hybrid_state import HybridSignature, HybridSnapshot
from read_twice.support.checks import require
from read_twice.support.tensor_files import (
    FilePath,
    damaged_file,
    read_metadata,
    read_tensors,
    require_version,
    write_tensors,
)

FORMAT, VERSION = "read-twice-hybrid-state", 1


class Kept(NamedTuple):
    """Documents that a hybrid has read.

    Attributes:
        state: after all of their tokens but those of `end`.
        end: where the last document stops.
        documents: a digest of each, by which it is recognised.
        signature: of the model that read them.
    """

    state: HybridSnapshot
    end: PendingTokens
    documents: list[str]
    signature: HybridSignature


def write_kept(
    path: FilePath, kept: Kept, *, model_type: str, vocabulary: str, system: str | None, overwrite: bool
) -> None:
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "model_type": model_type,
        "fingerprint": kept.signature.fingerprint,
        "config": json.dumps(kept.signature.config),
        "vocabulary": vocabulary,
        "length": str(kept.state.length),
        "end": json.dumps(kept.end._asdict()),
        "documents": json.dumps(kept.documents),
        "system": json.dumps(system),
    }
    write_tensors(path, kept.state.tensors, metadata, overwrite)


def read_kept(path: FilePath, *, model_type: str, vocabulary: str) -> tuple[Kept, str | None]:
    """The contents, and the system message. The caller checks the signature and the tensors against its model."""
    metadata = read_metadata(path)
    require(
        metadata.get("format") == FORMAT,
        f"{path} is not a saved state of a {model_type} model. Load the model that wrote it, or read the text again.",
    )
    require_version(path, metadata, [VERSION])
    tensors = read_tensors(path, metadata)
    try:
        fields = {name: json.loads(metadata[name]) for name in ("config", "length", "end", "documents", "system")}
        state, end = HybridSnapshot(tensors, int(fields["length"])), PendingTokens(**fields["end"])
        kept = Kept(state, end, fields["documents"], HybridSignature(metadata["fingerprint"], dict(fields["config"])))
        its_type, its_vocabulary = metadata["model_type"], metadata["vocabulary"]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise damaged_file(path, "its metadata cannot be read") from None
    require(its_type == model_type, f"{path} was written by another model, a {its_type}. Load that one.")
    require(its_vocabulary == vocabulary, f"{path} was written with another tokenizer. Load that one.")
    return kept, fields["system"]
