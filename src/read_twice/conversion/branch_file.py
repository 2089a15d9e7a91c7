"""The file of trained branches, which makes a distilled model when joined to its teacher.

It is safetensors, with the trained weights under their names in the model. Its metadata are `format`, `version`,
`layout`, and `teacher`, a SHA-256 of the teacher's weights and settings.
"""

import hashlib
import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from read_twice.conversion.teacher import build_hybrid, hybrid_config, is_branch, load_teacher, teacher_fields
from read_twice.modeling_jrt.model import JRTForCausalLM
from read_twice.support.checks import require
from read_twice.support.files import staged

FORMAT = "read-twice-branches"
VERSION = 1
READY = Path(__file__).with_name("ready")


def teacher_digest(teacher: PreTrainedModel) -> str:
    """A hash of its settings and of every weight, rounded to bfloat16 so that the loading dtype plays no part."""
    config = hybrid_config(teacher, [{}] * teacher.config.num_hidden_layers, None)
    settings = [config.num_attention_heads, float(config.rope_theta), config.rope_frequencies, config.rms_norm_eps]
    digest = hashlib.sha256(json.dumps(settings).encode())
    for _, parameter in sorted(teacher.named_parameters()):
        digest.update(parameter.detach().to("cpu", torch.bfloat16).view(torch.uint8).numpy())
    return digest.hexdigest()


def write_branches(path: Path, model: JRTForCausalLM, teacher: str, dtype: torch.dtype) -> None:
    """`teacher` is its digest."""
    tensors = {name: t.to("cpu", dtype).contiguous() for name, t in model.state_dict().items() if is_branch(name)}
    layout = {"layers": model.config.layer_overrides, "encoder_length": model.config.encoder_length}
    metadata = {"format": FORMAT, "version": str(VERSION), "teacher": teacher, "layout": json.dumps(layout)}
    with staged(path) as draft:
        save_file(tensors, draft, metadata)


def _metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    require(
        (metadata.get("format"), metadata.get("version")) == (FORMAT, str(VERSION)),
        f"{path} does not hold branches of format version {VERSION}. Upgrade read-twice.",
    )
    return metadata


def _other_teacher(path: Path, name: str) -> str:
    return f"{path.name} was trained for another teacher than {name}. Train this one's with `read-twice distill`."


def join(teacher: PreTrainedModel, path: Path, digest: str | None = None) -> JRTForCausalLM:
    """`digest` is the teacher's, if it is known already."""
    metadata = _metadata(path)
    require(was_trained_for(path, digest or teacher_digest(teacher)), _other_teacher(path, teacher.name_or_path))
    return build_hybrid(teacher, hybrid_config(teacher, **json.loads(metadata["layout"])), load_file(path))


def has_teachers_shape(name: str, path: Path) -> bool:
    """Whether `name` may be the branches' teacher, judged without fetching its weights."""
    fields = teacher_fields(name)
    depth = len(json.loads(_metadata(path)["layout"])["layers"])
    width = next(tensor for key, tensor in load_file(path).items() if key.endswith("gates.weight")).shape[1]
    return (fields.get("num_hidden_layers"), fields.get("hidden_size")) == (depth, width)


def was_trained_for(path: Path, digest: str) -> bool:
    return _metadata(path)["teacher"] == digest


def load_joined(name: str, path: Path, dtype: str) -> JRTForCausalLM:
    require(has_teachers_shape(name, path), _other_teacher(path, name))
    return join(load_teacher(name, dtype), path)


def ready_branches(preset: str) -> Path:
    """The branches that ship with the package."""
    return READY / f"SmolLM2-135M-Instruct-{preset}.safetensors"
