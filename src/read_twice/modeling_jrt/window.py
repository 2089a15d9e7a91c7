"""How a call's keys and values join a layer's window."""

import torch

from read_twice.core.layout import Layout
from read_twice.state.layers import Window
from read_twice.state.windows import GrowingWindow


def blank_window(
    device: torch.device, batch: int, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
) -> Window:
    """The window before a document's start. It takes no memory."""
    zeros = torch.zeros((), dtype=dtype, device=device).expand(batch, *shape)
    return Window(zeros, zeros)


def joined_and_after(before: Window, new: Window, layout: Layout) -> tuple[Window, Window]:
    """The window followed by the call's tokens, and the window after the call."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        joined = Window(*(torch.cat([old, added.to(old.dtype)], dim=1) for old, added in zip(before, new, strict=True)))
        return joined, window_after(joined, layout)
    growing = GrowingWindow(before, layout.length)
    joined = growing.joined()
    for whole, added in zip(joined, new, strict=True):
        whole[:, -layout.length :] = added
    return joined, grown(growing, layout)


def grown(growing: GrowingWindow, layout: Layout) -> Window:
    """A prompt's state is handed out contiguous, as a compiled step leaves its own, so that one graph serves both."""
    is_copied = layout.lengths is not None or (layout.length > 1 and layout.hands_out_state)
    return window_after(growing.joined(), layout) if is_copied else growing.after(layout.length)


def window_after(joined: Window, layout: Layout) -> Window:
    """A copy of each row's last real tokens."""
    memory = joined.keys.shape[1] - layout.length
    return Window(*(layout.last(part, memory).to(part.dtype) for part in joined))
