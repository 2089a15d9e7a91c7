"""Small models whose state is too small for their input, and that state's size."""

from typing import Any

import torch
from transformers import PreTrainedModel

from read_twice.runtime.layer_states import flatten_state
from read_twice.studies.small_models import new_model

BASED = "based"
TWICE = "based-twice"
JRT = "jrt"
NAMES = {BASED: "Based", TWICE: "Based, twice", JRT: "JRT"}


def readings(model: str) -> int:
    return 2 if model == TWICE else 1


def untied_model(architecture: str, seed: int, width: int, **fields: Any) -> Any:
    """Its embeddings start as large as its layers' outputs, so that a token stays distinct from what it reads."""
    common = {"hidden_size": width, "initializer_range": width**-0.5, "tie_word_embeddings": False}
    model = new_model(architecture, seed, **common, **fields)
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    return model


def alternating_model(seed: int, width: int, depth: int, mixer: str = "linear_attention", **fields: Any) -> Any:
    """Two heads of `mixer` alternate with gated convolutions, without MLPs.

    Attention comes first. To choose what it stores, a layer needs an earlier one to have read what is wanted.
    """
    layer_types = [(mixer, "conv")[index % 2] for index in range(depth)]
    return untied_model(
        "jrt", seed, width, num_hidden_layers=depth, layer_types=layer_types, conv_size=width, intermediate_size=0,
        num_attention_heads=2, encoder_length=None, use_official_mask=False, **fields,
    )  # fmt: skip


@torch.no_grad()
def state_bytes(model: PreTrainedModel) -> int:
    """All that one sequence carries from a token to the next, the convolutions' inputs included."""
    cache = model.cache_class()
    model.eval()(torch.ones(1, 4, dtype=torch.long, device=model.device), cache=cache)
    return sum(part.nbytes for state in cache.snapshot.states for part in flatten_state(state))
