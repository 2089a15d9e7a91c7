"""From the labels that a trainer sends to what each position must predict."""

import torch
from torch import Tensor
from torch.nn import functional as F

from read_twice.runtime.arguments import require_whole_sequences
from read_twice.runtime.layout import Layout

IGNORE = -100


def checked_labels(
    layout: Layout, labels: Tensor | None, shift_labels: Tensor | None, position_ids: Tensor | None
) -> Tensor:
    """For each token, itself if it is supervised and otherwise IGNORE."""
    if shift_labels is not None:
        if not bool(layout.past.any()):
            require_whole_sequences(position_ids, layout.mask)
        first = torch.full_like(shift_labels[:, :1], IGNORE) if labels is None else labels[:, :1]
        labels = torch.cat([first, shift_labels[:, :-1]], dim=1)
    if labels is None:
        raise ValueError(
            "`mlm_targets` add to the next-token loss, but no `labels` came. `label_smoothing_factor` and "
            "`compute_loss_func` keep them from the model: drop those, or set `mlm_probability` to 0."
        )
    if labels.shape != (layout.batch, layout.length):
        raise ValueError(
            f"`labels` has shape {tuple(labels.shape)}, but the input has {(layout.batch, layout.length)}."
        )
    return labels.to(layout.past.device)


def require_real_tokens(labels: Tensor, unpadded_vocab_size: int | None) -> None:
    """The loss leaves out the rows that only pad the vocabulary, so no label may name one."""
    if unpadded_vocab_size is None or torch.compiler.is_compiling():
        return
    largest = int(labels.max())
    if largest >= unpadded_vocab_size:
        raise ValueError(
            f"A label is {largest}, but ids from {unpadded_vocab_size} up only pad this model's vocabulary. If tokens "
            "were added, call `model.resize_token_embeddings(len(tokenizer))`."
        )


def next_token_targets(layout: Layout, labels: Tensor, shift_labels: Tensor | None) -> Tensor:
    """What each position must predict. Padding is no target, nor is a document's first token."""
    if layout.mask is not None or layout.packed:
        first = layout.columns == (layout.columns - layout.positions).clamp(min=0)
        skipped = layout.restore(first, first[:, 0])
        labels = labels.masked_fill(skipped if layout.mask is None else skipped | ~layout.mask, IGNORE)
    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORE)
    if shift_labels is not None:
        targets[:, -1] = shift_labels[:, -1]
    return targets


def prompt_lengths(layout: Layout, labels: Tensor) -> Tensor:
    """[documents], how many tokens of each come before its first supervised one."""
    return layout.count_leading(layout.compact(labels == IGNORE))
