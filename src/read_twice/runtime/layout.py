"""Where the real tokens, the documents and the prefixes of one forward call lie."""

import torch
from torch import Tensor

from read_twice.kernels.spans import row_spans


def take(tensor: Tensor, columns: Tensor) -> Tensor:
    """tensor[row, columns[row, i], ...] for every row and i."""
    columns = columns.to(tensor.device)
    return tensor[torch.arange(tensor.shape[0], device=tensor.device)[:, None], columns]


def real_first(mask: Tensor) -> Tensor:
    """For each row, the columns of its real tokens in order, then those of its padding."""
    return (~mask).to(torch.uint8).argsort(dim=1, stable=True)


class Layout:
    """The backbone moves each row's real tokens to the front, so that mixers only ever meet trailing padding.

    All fields but `mask` describe that compacted order.

    Attributes:
        mask: the caller's mask as booleans, or None if every token is real.
        lengths: real tokens in each row, or None if all are.
        positions: each token's index in its document, counting what a cache already holds.
        documents: [batch, length], each token's document if some row holds several, and otherwise None.
        spans: the documents, as the kernels take them.
        prefix: the documents' prefixes, or None if the call is causal.
        prefix_width: how many columns hold all the prefixes.
        key_mask: the official model's mask, or None.
        is_recorded: whether the cache will keep what it needs to undo this call.
        hands_out_state: whether the caller gets the state straight after this call, and not `generate` or no one.
        rotations: rotary tables that an earlier layer computed.
    """

    def __init__(
        self,
        batch: int,
        length: int,
        past: Tensor,
        mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        starts: Tensor | None = None,
    ) -> None:
        self.batch = batch
        self.length = length
        self.mask = mask
        self.past = past
        self.order = None if mask is None else real_first(mask)
        self.lengths = None if mask is None else mask.sum(1)
        self.spans = None if self.lengths is None else row_spans(self.lengths)
        self.columns = torch.arange(length, device=past.device).expand(batch, length)
        self.positions = (self.columns + past[:, None]).contiguous()
        self.documents: Tensor | None = None
        self.prefix: Tensor | None = None
        self.prefix_width = 0
        self.key_mask: Tensor | None = None
        self.is_recorded = self.hands_out_state = False
        self.rotations: dict[tuple[int | None, str], tuple[Tensor, Tensor]] = {}
        self._fewest_read: int | None = None
        if length > 1 and (position_ids is not None or starts is not None):
            self._split_documents(position_ids, starts)

    def _split_documents(self, position_ids: Tensor | None, flagged: Tensor | None) -> None:
        """A document starts where it is flagged, and where the position is 0 or does not rise."""
        starts = torch.zeros_like(self.columns, dtype=torch.bool) if flagged is None else self.compact(flagged).clone()
        if position_ids is not None:
            positions = self.compact(position_ids.to(starts.device).expand(self.batch, self.length))
            starts[:, 1:] |= (positions[:, 1:] == 0) | (positions.diff(dim=1) <= 0)
        starts &= self.real
        if not starts[:, 1:].any():
            return
        starts[:, 0] = True
        self.positions = self.columns - (self.columns * starts).cummax(1).values
        rows, columns = starts.nonzero(as_tuple=True)
        self.documents = starts.flatten().cumsum(0).view_as(starts) - 1
        self.spans = torch.stack([rows, columns, self._sum_into(rows, self.real)], dim=1)

    def _sum_into(self, template: Tensor, flags: Tensor) -> Tensor:
        assert self.documents is not None
        return torch.zeros_like(template).index_add(0, self.documents.flatten(), flags.flatten().long())

    @property
    def packed(self) -> bool:
        """Whether some row holds several documents."""
        return self.documents is not None

    @property
    def real(self) -> Tensor:
        return self.columns < (self.length if self.lengths is None else self.lengths[:, None])

    @property
    def row_lengths(self) -> Tensor:
        return torch.full_like(self.past, self.length) if self.lengths is None else self.lengths

    @property
    def document_spans(self) -> Tensor:
        return row_spans(self.row_lengths) if self.spans is None else self.spans

    @property
    def sequences(self) -> int:
        """How many separate states the call needs."""
        return self.batch if self.spans is None else self.spans.shape[0]

    def fewest_read(self) -> int:
        """By any row, before this call. On a GPU, asking waits for it."""
        if self._fewest_read is None:
            self._fewest_read = int(self.past.min())
        return self._fewest_read

    def spans_on(self, like: Tensor) -> Tensor | None:
        return None if self.spans is None else self.spans.to(like.device)

    def count(self, flags: Tensor) -> Tensor:
        """How many real tokens of each document have the flag."""
        flags = flags & self.real
        return self._sum_into(self.document_spans[:, 0], flags) if self.packed else flags.sum(1)

    def count_leading(self, flags: Tensor) -> Tensor:
        """How many tokens at the start of each document have the flag."""
        last_unflagged = torch.where(flags, -1, self.columns).cummax(1).values
        return self.count(last_unflagged < (self.columns - self.positions).clamp(min=0))

    def spread(self, values: Tensor) -> Tensor:
        """One value for each document as one for each token."""
        return values[self.documents] if self.packed else values[:, None].expand(-1, self.length)

    def leading_flags(self, lengths: Tensor) -> Tensor:
        """Flags, in the caller's order, on as many first tokens of each document as `lengths` says."""
        flags = self.positions < self.spread(lengths)
        return flags if self.mask is None else self.restore(flags, flags[:, 0]) & self.mask

    def compact(self, tensor: Tensor) -> Tensor:
        return tensor if self.order is None else take(tensor, self.order)

    def restore(self, tensor: Tensor, before: Tensor) -> Tensor:
        """Undoes `compact`. Padding repeats the real token before it, or `before` where this call has none.

        A row's last column thus always predicts its next token, however it is padded.
        """
        if self.mask is None:
            return tensor
        return take(torch.cat([before[:, None].to(tensor), tensor], dim=1), self.mask.cumsum(1))

    def tail(self, before: Tensor, x: Tensor) -> Tensor:
        """The last real entries of `before` followed by `x`, as many as `before` has, in float32."""
        size = before.shape[1]
        if self.lengths is not None or torch.compiler.is_compiling():  # one graph for every length
            return self.last(torch.cat([before.float(), x.float()], dim=1), size)
        return torch.cat([before[:, self.length :].float(), x[:, max(0, self.length - size) :].float()], dim=1)

    def last(self, joined: Tensor, size: int) -> Tensor:
        """The same from `joined`, which is `size` earlier entries and then the call's."""
        if self.lengths is None:
            return joined.narrow(1, self.length, size).float().clone(memory_format=torch.contiguous_format)
        return take(joined.float(), self.lengths[:, None] + torch.arange(size, device=self.lengths.device))

    def shortened(self, columns: int) -> "Layout":
        """The layout had the caller sent only the first `columns` columns."""
        keep = self.columns < columns
        return Layout(self.batch, self.length, self.past, keep if self.mask is None else self.mask & keep)
