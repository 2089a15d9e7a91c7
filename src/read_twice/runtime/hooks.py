"""Shows users' hooks the tokens in the caller's columns, although layers work with each row's padding at its end."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.utils._pytree import tree_map_only

from read_twice.runtime.layout import Layout, take
from read_twice.support.checks import require

# Their hooks shard, move or compute weights, or ask for gradients. They read no tokens.
PLUMBING = ("torch.", "transformers.", "peft.", "accelerate.", "deepspeed.")

_moved_layout: ContextVar[Layout | None] = ContextVar("moved_layout", default=None)


def _is_watching(hook: Any) -> bool:
    return not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(PLUMBING)


def _forward_hooks(root: nn.Module) -> Iterator[tuple[dict[int, Any], int, bool]]:
    """Each watching hook's table and key, and whether it runs before its module."""
    tables = [(every_module._global_forward_pre_hooks, True), (every_module._global_forward_hooks, False)]
    for module in root.modules():
        tables += [(module._forward_pre_hooks, True), (module._forward_hooks, False)]
    for table, is_before in tables:
        yield from ((table, key, is_before) for key, hook in list(table.items()) if _is_watching(hook))


def is_watched(parent: nn.Module) -> bool:
    """Whether a hook on one of its modules would notice if rows or columns were regrouped for speed."""
    return any(any(_forward_hooks(child)) for child in parent.children())


def hooks_in_callers_columns(block: nn.Module, layout: Layout) -> AbstractContextManager[None]:
    """Within this, the hooks of a block and of its modules get tensors in the caller's order."""
    if layout.mask is None or torch.compiler.is_compiling() or _moved_layout.get() is layout:
        return nullcontext()
    hooks = list(_forward_hooks(block))
    has_backward_hooks = any(module._backward_hooks or module._backward_pre_hooks for module in block.modules())
    if not (hooks or has_backward_hooks) or torch.equal(layout.mask, layout.real):
        return nullcontext()
    require(
        not (has_backward_hooks and torch.is_grad_enabled()),
        "A module's backward hook would see these rows in another order. Pad on the right, or use the tensor's own "
        "`register_hook` inside a forward hook.",
    )
    for table, key, is_before in hooks:
        if not isinstance(table[key], InCallersColumns):
            table[key] = InCallersColumns(table[key], is_before)  # under the same key, so that its handle removes it
    return _moved_by(layout)


@contextmanager
def _moved_by(layout: Layout) -> Iterator[None]:
    token = _moved_layout.set(layout)
    try:
        yield
    finally:
        _moved_layout.reset(token)


class InCallersColumns:
    """A hook that gets its per-token tensors in the caller's order. What it returns or changes is moved back."""

    def __init__(self, hook: Callable[..., Any], is_before: bool) -> None:
        self.hook = hook
        self.is_before = is_before

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        layout = _moved_layout.get()
        if layout is None or layout.order is None:
            return self.hook(module, *given)
        args, *rest = given  # then the keywords if it asked for them, and the output
        has_state = any(isinstance(each, Layout) for each in args)
        back = layout.order.argsort(1)
        shown = [_reordered(each, back, has_state) for each in given]
        result = self.hook(module, *shown)
        if self.is_before and rest:
            return tuple(_reordered(each, layout.order, has_state) for each in result or shown)
        return _reordered(shown[-1] if result is None else result, layout.order, has_state)  # it may write in place


def _reordered(values: Any, columns: Tensor, has_state: bool) -> Any:
    """Takes `columns`, [batch, length], from each tensor of tokens. A state follows the tokens, and stays as it is."""
    if has_state and isinstance(values, tuple):
        parts = _reordered(values[0], columns, False), *values[1:]
        return type(values)(*parts) if hasattr(values, "_fields") else parts
    return tree_map_only(Tensor, lambda x: take(x, columns) if x.shape[:2] == columns.shape else x, values)
