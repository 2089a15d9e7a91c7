"""The state of a recurrent model between calls."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import Cache, PreTrainedModel

from read_twice.runtime.layer_states import LayerState, alone_in_memory
from read_twice.runtime.signature import Signature
from read_twice.runtime.snapshot import Recording, Snapshot
from read_twice.runtime.state_file import Upgrade, read_state, state_metadata
from read_twice.runtime.state_views import LayerViews, changed_state
from read_twice.support.tensor_files import write_tensors

CacheT = TypeVar("CacheT", bound="RecurrentCache")


class RecurrentCache(Cache):
    """A model's state, which can be copied, indexed, rolled back, differentiated and saved.

    A forward call replaces the tensors and never changes them, so copies are free and independent. `snapshot`, `sign`,
    `memo`, `commit`, `own_layer`, `replace_layer`, `transaction`, `in_transaction` and `unrecorded` are for the
    package's own code, and may change.
    """

    model_type: ClassVar[str]
    upgrade_file: ClassVar[Upgrade | None] = None  # set by the package root

    def __init__(self) -> None:
        """Makes an empty cache, which the first model to use it fills."""
        super().__init__(layers=[])
        self._snapshot: Snapshot | None = None
        self._signature = Signature()
        self._recordings: list[Recording] | None = None  # None while nothing is being recorded
        self._cropped = False
        self._is_draft = False
        self._in_transaction = False
        self._memo: dict[Any, Any] = {}
        self._handed_out: dict[int, LayerState] = {}  # by `layers`, so that the user may write to them

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        pytree.register_pytree_node(  # lets `torch.export` take and return a cache
            cls,
            lambda cache: (list(cache._named_tensors().values()), cache._structure()),
            cls._from_leaves,
            serialized_type_name=f"{cls.__module__}.{cls.__name__}",
            flatten_with_keys_fn=lambda cache: (
                [(pytree.MappingKey(name.replace(".", "_")), leaf) for name, leaf in cache._named_tensors().items()],
                cache._structure(),
            ),
        )

    def _named_tensors(self) -> dict[str, Tensor]:
        return {} if self._snapshot is None else self._snapshot.named_tensors()

    def _structure(self) -> list[Any]:
        """In lists alone, which is how an exported program's JSON gives it back."""
        layers = () if self._snapshot is None else self._snapshot.structure
        return [list(self._named_tensors()), [list(layer) for layer in layers]]

    @classmethod
    def _from_leaves(cls: type[CacheT], leaves: Any, structure: Any) -> CacheT:
        cache = cls()
        names, layers = structure
        if names:
            cache._snapshot = Snapshot.from_named(dict(zip(names, leaves, strict=True)), layers)
        return cache

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch={self.batch_size}, length={self.get_seq_length()}, bytes={self.nbytes})"

    # What it holds

    @property
    def snapshot(self) -> Snapshot | None:
        """The contents, as a value that later calls leave as it is. None while the cache is empty."""
        return self._snapshot

    @property
    def layers(self) -> Any:
        """Each layer's state, whose tensors have names. They can be read, assigned, or changed in place."""
        return LayerViews(self)

    @layers.setter
    def layers(self, states: Sequence[Any]) -> None:
        if len(states) or hasattr(self, "_snapshot"):  # transformers' constructor sets an empty list
            for own, other in zip(self.layers, states, strict=True):
                own.copy_(other)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The caller's tokens, padding included, without those that `generate` added.

        Args:
            layer_idx: any layer; all have read the same tokens.
        """
        return 0 if self._snapshot is None else int(self._snapshot.history.columns[0])

    def get_max_length(self, layer_idx: int | None = None) -> int:
        """-1, which to transformers means no limit.

        Args:
            layer_idx: any layer.
        """
        return -1

    @property
    def batch_size(self) -> int:
        """The number of rows, or -1 while the cache is empty."""
        return -1 if self._snapshot is None else self._snapshot.positions.shape[0]

    @property
    def nbytes(self) -> int:
        """The size of the state. Only full attention's part of it grows with the length read."""
        return sum(tensor.nbytes for tensor in self._named_tensors().values())

    @property
    def is_initialized(self) -> bool:
        """Whether anything has been read."""
        return self._snapshot is not None

    @property
    def is_compileable(self) -> bool:
        """False, or `generate` would swap the 2D mask for 4D ones. A decode step compiles all the same."""
        return False

    @property
    def is_croppable(self) -> bool:
        """Whether calls are being recorded for `crop`."""
        return self._recordings is not None

    # Copies and rows

    def reset(self) -> None:
        """Empties the cache, after which any model of its kind can use it."""
        self._snapshot, self._signature = None, Signature()
        self._handed_out = {}
        self._forget_recordings()

    def copy(self: CacheT) -> CacheT:
        """An independent cache with the same contents. Gradients still flow through it."""
        twin = type(self)()
        twin._snapshot, twin._signature = self._snapshot, Signature(self._signature.fingerprint)
        twin._recordings = copy.copy(self._recordings)
        for index in self._handed_out if self._snapshot is not None else ():
            twin.own_layer(index)
        return twin

    __copy__ = copy

    def __deepcopy__(self: CacheT, memo: dict[int, Any]) -> CacheT:
        twin = self.copy()
        twin._snapshot = None if self._snapshot is None else self._snapshot.map(Tensor.clone)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        snapshot = None if self._snapshot is None else self._snapshot.map(alone_in_memory)
        return {"_snapshot": snapshot, "_fingerprint": self._signature.fingerprint}

    def __setstate__(self, state: dict[str, Any]) -> None:
        RecurrentCache.__init__(self)
        self._snapshot, self._signature = state["_snapshot"], Signature(state["_fingerprint"])

    def detach(self: CacheT) -> CacheT:
        """A copy cut off from the autograd graph, for truncated backpropagation through time.

        `forward` continues it even after an optimiser has changed the model's weights.
        """
        twin = self.copy()
        twin._signature = self._signature._replace(spans_updates=True)
        twin._map(Tensor.detach)
        return twin

    def _map(self, function: Callable[[Tensor], Tensor]) -> None:
        self._snapshot = None if self._snapshot is None else self._snapshot.map(function)
        self._forget_recordings()

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        """Keeps some rows.

        Args:
            indices: the rows, in their new order. One may come several times.
        """
        rows = torch.atleast_1d(torch.as_tensor(indices))
        self._map(lambda tensor: tensor[rows.to(tensor.device)])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """`batch_select_indices`, under the name that beam search uses.

        Args:
            beam_idx: the row that each beam continues.
        """
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Repeats each row in its place.

        Args:
            repeats: how many rows each becomes.
        """
        self._map(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    # Undoing

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on, keeps what `crop` needs to undo the calls made since the last `crop`.

        Args:
            **kwargs: transformers' hints of how much to keep. All of it is kept.
        """
        if self._recordings is None:
            self._recordings = []

    def _forget_recordings(self) -> None:
        if self._recordings is not None:
            self._recordings = []

    def crop(self, tokens_to_remove: int) -> None:
        """Forgets the last tokens, which must have been read since `activate_past_recording()`.

        Args:
            tokens_to_remove: -n forgets n tokens, and zero none. A positive number is the length to keep.
        """
        count = int(tokens_to_remove)
        count = -count if count <= 0 else max(0, self.get_seq_length() - count)
        recordings = list(self._recordings or ())
        snapshot = self._snapshot
        recorded = sum(recording.length for recording in recordings)
        if self._is_draft:  # an assistant is sent its whole history, and reads only what it lacks
            count = min(count, recorded)
        if count > recorded:
            raise ValueError(
                f"Cannot forget {count} tokens: a recurrent state can only undo calls made after "
                f"`activate_past_recording()`, which hold {recorded}. Or keep a `copy()` to return to."
            )
        while count:
            length, after = recordings.pop()
            kept = max(0, length - count)
            count -= length - kept
            if not count:
                snapshot = after(kept)
                recordings += [Recording(kept, after)] if kept else []
        self._snapshot = snapshot
        self._cropped = True
        self._recordings = None if self._recordings is None else recordings

    # Files

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes a safetensors file that only the same model will continue.

        Args:
            path: the file. It appears whole or not at all.
            overwrite: whether to replace a file that is there.
        """
        if self._snapshot is None:
            raise ValueError("The cache is empty; run the model with `use_cache=True` first.")
        if self._signature.fingerprint is None:
            raise ValueError("Only compiled code has used this cache, so its model is unknown; read once uncompiled.")
        metadata = state_metadata(self._snapshot, self.model_type, self._signature.fingerprint)
        write_tensors(path, self._snapshot.named_tensors(), metadata, overwrite)

    @classmethod
    def load(cls: type[CacheT], path: str | os.PathLike[str]) -> CacheT:
        """Reads a saved state, and refuses a damaged one. The state moves to the model's device on first use.

        Args:
            path: a file that `save` wrote, in this release or an earlier one.
        """
        cache = cls()
        cache._snapshot, fingerprint = read_state(path, cls.model_type, cls.upgrade_file)
        cache._signature = Signature(fingerprint)
        return cache

    # How the package's code changes it

    def sign(self, backbone: PreTrainedModel, is_strict: bool = False) -> None:
        """Refuses a model that did not write this state, or has changed since, and otherwise records it as the writer.

        Args:
            backbone: the model that is about to continue the state.
            is_strict: whether to refuse also weights that training has moved.
        """
        if torch.compiler.is_compiling() or (self._in_transaction and self._signature.is_of(backbone)):
            return
        has_only_shapes = backbone.norm.weight.is_meta and not hasattr(backbone.norm, "_hf_hook")
        if not has_only_shapes:
            self._signature = self._signature.renewed(backbone, self._snapshot, is_strict)

    @property
    def in_transaction(self) -> bool:
        """Whether `generate` is advancing it."""
        return self._in_transaction

    @property
    def memo(self) -> dict[Any, Any]:
        """Where the calls of one transaction keep what they have worked out about the model. Otherwise it is new."""
        return self._memo if self._in_transaction else {}

    def commit(self, snapshot: Snapshot | None, recording: Recording | None = None) -> None:
        """Replaces the contents.

        Args:
            snapshot: the new contents, or None to read from the start again.
            recording: how `crop` can undo the call that led to them.
        """
        self._snapshot = snapshot
        if self._recordings is not None and recording is not None:
            self._recordings = [recording] if self._cropped else [*self._recordings, recording]
            self._cropped = False

    def own_layer(self, index: int) -> LayerState:
        """One layer's state, in memory that no other cache shares.

        Args:
            index: the layer.
        """
        assert self._snapshot is not None
        state = self._snapshot.states[index]
        if self._handed_out.get(index) is not state:
            state = changed_state(state, Tensor.clone)
            self.replace_layer(index, state, is_own=True)
        return state

    def replace_layer(self, index: int, state: LayerState, is_own: bool = False) -> None:
        """Replaces one layer's state.

        Args:
            index: the layer.
            state: its new state, after the same tokens.
            is_own: whether no other cache shares its memory.
        """
        if is_own:
            self._handed_out[index] = state
        assert self._snapshot is not None
        states = self._snapshot.states
        self.commit(self._snapshot._replace(states=(*states[:index], state, *states[index + 1 :])))

    @contextmanager
    def transaction(self, backbone: PreTrainedModel, is_callers: bool, is_draft: bool = False) -> Iterator[None]:
        """Many forward calls that take effect together or not at all. The model is checked once, at the start.

        Args:
            backbone: the model that makes the calls.
            is_callers: whether the caller passed this cache in, and so will see it afterwards.
            is_draft: whether it is an assistant's, whose main model crops it between transactions.
        """
        self.sign(backbone, is_strict=not is_draft)
        before = self._snapshot
        stays_recording = is_draft or self.is_croppable
        self._in_transaction = True
        self._is_draft = is_draft
        self._is_user_defined = is_callers  # transformers' own flag
        try:
            yield
        except BaseException:
            self._snapshot = before
            self._forget_recordings()
            raise
        finally:
            self._in_transaction = False
            self._memo = {}
            if not stays_recording:
                self._recordings = None

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Calls that `crop` cannot undo, so that they keep no activations. Nor can it then undo earlier ones."""
        was_recording = self.is_croppable
        self._recordings = None
        try:
            yield
        finally:
            self._recordings = [] if was_recording else None


def either_cache(cache: Any, past_key_values: Any) -> Any:
    """The cache that a caller gave under either of its names."""
    if cache is not None and past_key_values is not None and cache is not past_key_values:
        raise ValueError("`cache` and `past_key_values` are two names for one argument; pass only one.")
    return past_key_values if cache is None else cache
