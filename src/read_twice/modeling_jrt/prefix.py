"""The prefix rules: which tokens the encoder reads, and that no loss is taken on what it has seen."""

import torch
from torch import Tensor

from read_twice.runtime.layout import Layout


def check(condition: Tensor, message: str) -> None:
    """Raises unless every entry holds. In compiled code, the check becomes part of the graph."""
    if torch.compiler.is_compiling():
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise ValueError(message)


def named_prefix(layout: Layout, prefix_lengths: Tensor | None, prefix_mask: Tensor | None) -> Tensor | None:
    """Each document's prefix length as the caller named it, before `encoder_length` caps it."""
    if prefix_lengths is not None and prefix_mask is not None:
        raise ValueError("Pass `prefix_lengths` or `prefix_mask`, not both.")
    device = layout.past.device
    if prefix_mask is not None:
        if prefix_mask.shape != (layout.batch, layout.length):
            raise ValueError(f"`prefix_mask` must have the input's shape, {(layout.batch, layout.length)}.")
        flags = layout.compact(prefix_mask.to(device) != 0)
        lengths = layout.count(flags)
        check(lengths == layout.count_leading(flags), "`prefix_mask` must flag an unbroken start of each document.")
        return lengths
    if prefix_lengths is None:
        return None
    if layout.packed:
        raise ValueError("`prefix_lengths` has one entry a row, but these rows are packed; use `prefix_mask`.")
    lengths = torch.as_tensor(prefix_lengths, device=device)
    if lengths.is_floating_point() or lengths.dtype == torch.bool or lengths.shape not in ((), (layout.batch,)):
        raise ValueError(f"`prefix_lengths` must hold one integer for each of the {layout.batch} rows.")
    check(lengths >= 0, "`prefix_lengths` must not be negative.")
    return lengths.long().expand(layout.batch)


def capped(lengths: Tensor, encoder_length: int | None) -> Tensor:
    return lengths if encoder_length is None else lengths.clamp(max=encoder_length)


def set_prefix(layout: Layout, lengths: Tensor, encoder_length: int | None) -> None:
    rows, starts, sizes = layout.document_spans.unbind(1)
    lengths = capped(lengths, encoder_length)
    check(
        lengths <= sizes,
        "`prefix_lengths` exceeds the real tokens of a row. It does not count padding, and the whole prefix must come "
        "in one call.",
    )
    layout.prefix = torch.stack([rows, starts, lengths], dim=1)
    layout.prefix_width = layout.length if torch.compiler.is_compiling() else max(1, int((starts + lengths).max()))


def require_no_leak(layout: Layout, lengths: Tensor, unsupervised: Tensor) -> None:
    """For each document, `lengths` is its capped prefix, and `unsupervised` its tokens before the first label."""
    ends_before_the_labels = lengths <= unsupervised
    has_no_labels = unsupervised == layout.document_spans[:, 2]
    check(
        ends_before_the_labels | has_no_labels,
        "The prefix covers a supervised token. The encoder sees that token, so its loss would be a leak: set the "
        "labels inside the prefix to -100, or shorten the prefix.",
    )


def require_fixed_prefix(lengths: Tensor, fixed: Tensor, encoder_length: int | None, is_flags: bool) -> None:
    """A call that continues a cache may name no prefix, or repeat the cache's own as `prefix_lengths`."""
    names_none = lengths == 0
    repeats_it = capped(lengths, encoder_length) == fixed.to(lengths.device)
    check(
        names_none if is_flags else names_none | repeats_it,
        "Tokens that continue a cache are causal, and its prefix is already fixed. Drop `prefix_lengths` and "
        "`prefix_mask`, or read everything again without the cache.",
    )
