"""What collators and trainers add to a call. Each is honoured, refused, or known to mean nothing here."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from read_twice.kernels.dispatch import warn_once

PERMUTED = "These models read from left to right; batch with `DataCollatorForLanguageModeling(tokenizer, mlm=False)`."
REFUSED = {
    "cache_params": "Pass the state as `cache`.",
    "past_key_value": "Pass the state as `cache`.",
    "prefix_length": "Its name is `prefix_lengths`.",
    "perm_mask": PERMUTED,
    "target_mapping": PERMUTED,
    "head_mask": "No head can be masked; drop it.",
    "encoder_hidden_states": "These models have no cross-attention; put that text in the prompt.",
    "decoder_input_ids": "These models have one input; append those ids to `input_ids`.",
}
BOUNDARIES = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")
FOR_THE_HEAD = ("num_items_in_batch", "shift_labels", "mlm_weights", "logits_to_keep")
WITHOUT_MEANING = (  # to a Llama either, or without experts or flash attention
    "token_type_ids", "special_tokens_mask", "length", "cache_position", "max_length_q", "max_length_k", "max_seqlen",
    "output_router_logits", "skip_logits", "tokenizer",
)  # fmt: skip
KNOWN = frozenset((*BOUNDARIES, *FOR_THE_HEAD, *WITHOUT_MEANING, "output_attentions", "is_causal"))


def check_further_arguments(arguments: Mapping[str, Any]) -> None:
    """For what the backbone's `forward` has no name for."""
    if arguments.get("output_attentions"):
        raise ValueError("These models form no attention matrices; drop `output_attentions`.")
    if arguments.get("is_causal") is False:
        raise ValueError("`is_causal=False` is not supported. A JRT reads its `prefix_lengths` tokens non-causally.")
    if arguments.get("mlm_targets") is not None:
        raise ValueError(
            "The backbone got `mlm_targets`, whose loss only the language-model head computes. TRL's SFTTrainer "
            "skips that head: use transformers' Trainer, or give the collator `mlm_probability=0`."
        )
    for name, value in arguments.items():
        if value is None or name in KNOWN:
            continue
        if name in REFUSED:
            raise ValueError(f"`{name}` is not supported. {REFUSED[name]}")
        if not torch.compiler.is_compiling():
            warn_once(f"`{name}` means nothing to this model, and is ignored.")


def document_starts(arguments: Mapping[str, Any], like: Tensor) -> Tensor | None:
    """Flags, [batch, length], where `seq_idx` or `cu_seq_lens_q` begins a document, if either is given."""
    given = {name: arguments[name] for name in BOUNDARIES if arguments.get(name) is not None}
    if not given:
        return None
    starts = torch.zeros(like.shape[:2], dtype=torch.bool, device=like.device)
    for name, value in given.items():
        numbers = torch.as_tensor(value, device=like.device)
        if name == "seq_idx":
            if numbers.shape != starts.shape:
                raise ValueError(f"`seq_idx` must have the input's shape, {tuple(starts.shape)}.")
            starts[:, 1:] |= numbers.diff(dim=1) != 0
        else:
            ends = numbers.flatten().long()
            if int(ends[-1]) != starts.numel():
                raise ValueError(f"`{name}` must end at the input's {starts.numel()} tokens, not at {int(ends[-1])}.")
            starts.view(-1)[ends[ends < starts.numel()]] = True
    return starts


def require_whole_sequences(position_ids: Tensor | None, mask: Tensor | None) -> None:
    """For a call with `shift_labels` and no cache, which is how a sequence that is split among processes arrives."""
    if position_ids is None or torch.compiler.is_compiling():
        return
    positions = position_ids if mask is None else position_ids * mask
    follows_a_token = True if mask is None else mask[:, :-1]
    if bool((positions[:, 0] > 0).any() | ((positions.diff(dim=1) > 1) & follows_a_token).any()):
        raise ValueError(
            "`shift_labels` came with `position_ids` that skip tokens, as under context or sequence parallelism. A "
            "recurrent state needs the whole sequence: set `cp_size` and `sp_size` in `parallelism_config` to 1."
        )
