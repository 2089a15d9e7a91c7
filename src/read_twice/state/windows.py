"""Keys and values that are appended to in place, although no state is ever written to.

A window is a view into a longer buffer, and new tokens go just past its end, where no view can see them yet. The right
to write there is a note on the keys, which the first call to continue the window takes. Any other copy of the state
finds no note, and moves to a buffer of its own. So copies, rolled-back states and other threads keep what they had.
"""

import torch
from torch import Tensor

from read_twice.state.layers import KeyValues, Window

ROOM = "_read_twice_room"  # tokens free after the window
SPARE_SHARE = 4  # a new buffer has a quarter of the window to spare
LARGEST_BUFFER = 3  # times the window; a state does not hold on to a longer call's


class GrowingWindow:
    """A layer's keys and values with room after them for one call's tokens, which the caller must then write.

    Attributes:
        before: the keys and values as they were, in their buffer.
        keeps_all: whether they are full attention's, from which no token ever leaves.
    """

    def __init__(self, state: Window | KeyValues, length: int) -> None:
        room = state.keys.__dict__.pop(ROOM, 0)
        is_locked = state.keys.is_inference() and not torch.is_inference_mode_enabled()
        self.keeps_all = isinstance(state, KeyValues)
        self.before = Window(*state)
        if room < length or is_locked:
            kept = state.keys.shape[1] + (length if self.keeps_all else 0)
            room = length + max(1, kept // SPARE_SHARE)
            self.before = Window(*(_in_new_buffer(part, room) for part in state))
        self.length = length
        self.room = room

    def joined(self) -> Window:
        """The earlier tokens, then the call's."""
        return self._view(0, self.length)

    def after(self, tokens: int) -> Window | KeyValues:
        """The state once every row has read this many of the call's tokens."""
        state = KeyValues(*self._view(0, tokens)) if self.keeps_all else self._view(tokens, 0)
        keys = state.keys
        holds_a_large_buffer = keys.untyped_storage().nbytes() > LARGEST_BUFFER * keys.nbytes
        if not self.keeps_all and (self.length > 1 or not keys.numel()) and holds_a_large_buffer:
            return Window(keys.clone(), state.values.clone())
        keys.__dict__[ROOM] = self.room - tokens
        return state

    def _view(self, later: int, longer: int) -> Window:
        """Another view of the buffers, which starts `later` and is `longer`, both in tokens."""
        keys, values = self.before
        batch, memory, groups, width = keys.shape
        strides = keys.stride()
        place = (batch, memory + longer, groups, width), strides, keys.storage_offset() + later * strides[1]
        return Window(keys.as_strided(*place), values.as_strided(*place))


def _in_new_buffer(part: Tensor, room: int) -> Tensor:
    batch, memory, *rest = part.shape
    return part.new_empty(batch, memory + room, *rest)[:, :memory].copy_(part)


def alone_in_memory(tensor: Tensor) -> Tensor:
    """The tensor without the rest of its buffer, which pickling would store too."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
