"""`cache.layers`: each layer's state by name, to read or change."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from read_twice.runtime.layer_states import LayerState, flatten_state, kind_of, unflatten_state
from read_twice.support.checks import require


def changed_state(state: LayerState, change: Callable[[Tensor], Tensor]) -> LayerState:
    return unflatten_state(kind_of(state), [change(tensor) for tensor in flatten_state(state)])


class StateView:
    """One layer's state in one cache, or a named group within it. Each attribute is a tensor or another group.

    Assigning to one, or writing to it in place, changes this cache and no copy of it.
    """

    _cache: Any
    _index: int
    _path: tuple[str, ...]

    def __init__(self, cache: Any, index: int, path: tuple[str, ...] = ()) -> None:
        vars(self).update(_cache=cache, _index=index, _path=path)

    def _within(self, state: Any) -> Any:
        for name in self._path:
            state = getattr(state, name)
        return state

    @property
    def names(self) -> tuple[str, ...]:
        """Its attributes, such as "tail" and "matrix"."""
        group = self._within(self._cache.snapshot.states[self._index])
        return tuple(name for name in group._fields if getattr(group, name) is not None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self.names:
            raise AttributeError(name if name.startswith("_") else f"This state has {self.names}, and no {name!r}.")
        part = getattr(self._within(self._cache.own_layer(self._index)), name)
        return part if isinstance(part, Tensor) else StateView(self._cache, self._index, (*self._path, name))

    def __setattr__(self, name: str, value: Any) -> None:
        old = getattr(self, name)
        if isinstance(old, StateView):
            return old.copy_(value)
        new = torch.as_tensor(value)
        require(
            new.dim() == 0 or (new.shape[1:] == old.shape[1:] and len(new) in (1, len(old))),
            f"`{name}` has shape {tuple(old.shape)}, so it cannot become one of {tuple(new.shape)}.",
        )
        new = new.to(old).expand_as(old).clone(memory_format=torch.contiguous_format)
        state = _with_part(self._cache.own_layer(self._index), (*self._path, name), new)
        self._cache.replace_layer(self._index, state, is_own=True)

    def copy_(self, other: "StateView") -> None:
        """Takes the values of another layer's state, of the same kind and shape."""
        require(getattr(other, "names", None) == self.names, f"Give a layer's state that has {self.names}.")
        for name in self.names:
            setattr(self, name, getattr(other, name))

    def mul_(self, factor: float) -> None:
        """Multiplies every tensor in it."""
        for name in self.names:
            part = getattr(self, name)
            part.mul_(factor) if isinstance(part, StateView) else setattr(self, name, part * factor)

    def zero_(self) -> None:
        """Sets every tensor in it to zero."""
        for name in self.names:
            part = getattr(self, name)
            part.zero_() if isinstance(part, StateView) else setattr(self, name, 0)

    def __repr__(self) -> str:
        group = self._within(self._cache.snapshot.states[self._index])
        parts = {name: getattr(group, name) for name in self.names}
        shown = (f"{name}={list(part.shape) if isinstance(part, Tensor) else '...'}" for name, part in parts.items())
        return f"{type(group).__name__}({', '.join(shown)})"


def _with_part(state: Any, path: tuple[str, ...], new: Tensor) -> Any:
    name, *rest = path
    return state._replace(**{name: _with_part(getattr(state, name), tuple(rest), new) if rest else new})


class LayerViews(Sequence[StateView]):
    """One for each layer, or none while the cache is empty."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __len__(self) -> int:
        return 0 if self._cache.snapshot is None else len(self._cache.snapshot.states)

    def __iter__(self) -> Iterator[StateView]:
        return (StateView(self._cache, index) for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __setitem__(self, index: int, other: StateView) -> None:
        self[index].copy_(other)

    def __repr__(self) -> str:
        return repr(list(self))
