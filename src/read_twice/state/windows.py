"""A window that grows in place, although no state is ever written to.

A window is a view into a longer buffer, and new tokens go just past its end, where no view can see them yet. The right
to write there is a note on the keys, which the first call to continue the window takes. Any other copy of the state
finds no note, and moves to a buffer of its own. So copies, rolled-back states and other threads keep what they had.
"""

import torch
from torch import Tensor

from read_twice.state.layers import Window

ROOM = "_read_twice_room"  # tokens free after the window
SPARE_SHARE = 4  # a new buffer has a quarter of the window to spare
LARGEST_BUFFER = 3  # times the window; a state does not hold on to a longer call's


class GrowingWindow:
    """A window with room after it for one call's tokens, which the caller must then write.

    Attributes:
        before: the window as it was, in its buffer.
    """

    def __init__(self, window: Window, length: int) -> None:
        room = window.keys.__dict__.pop(ROOM, 0)
        is_locked = window.keys.is_inference() and not torch.is_inference_mode_enabled()
        if room < length or is_locked:
            memory = window.keys.shape[1]
            room = length + max(1, memory // SPARE_SHARE)
            window = Window(*(_in_new_buffer(part, room) for part in window))
        self.before, self.length, self.room = window, length, room

    def joined(self) -> Window:
        """The window, then the call's tokens."""
        return self._view(0, self.length)

    def after(self, tokens: int) -> Window:
        """The window once every row has read this many of the call's tokens."""
        window = self._view(tokens, 0)
        keys = window.keys
        if (self.length > 1 or not keys.numel()) and keys.untyped_storage().nbytes() > LARGEST_BUFFER * keys.nbytes:
            return Window(keys.clone(), window.values.clone())
        keys.__dict__[ROOM] = self.room - tokens
        return window

    def _view(self, later: int, longer: int) -> Window:
        """Of the same buffers, which are laid out alike. Both numbers count tokens."""
        keys, values = self.before
        (batch, memory, groups, width), strides = keys.shape, keys.stride()
        place = (batch, memory + longer, groups, width), strides, keys.storage_offset() + later * strides[1]
        return Window(keys.as_strided(*place), values.as_strided(*place))


def _in_new_buffer(part: Tensor, room: int) -> Tensor:
    batch, memory, *rest = part.shape
    return part.new_empty(batch, memory + room, *rest)[:, :memory].copy_(part)


def alone_in_memory(tensor: Tensor) -> Tensor:
    """The tensor without the rest of its buffer, which pickling would store too."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
