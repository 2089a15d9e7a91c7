"""The loop over layers that both models share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from read_twice.configuration.base import RecurrentConfig
from read_twice.kernels.dispatch import Operator
from read_twice.runtime.arguments import check_further_arguments, document_starts
from read_twice.runtime.block import Rewind
from read_twice.runtime.cache import RecurrentCache, either_cache
from read_twice.runtime.layer_states import LayerState
from read_twice.runtime.layers import multiplied
from read_twice.runtime.layout import Layout
from read_twice.runtime.limits import Limits
from read_twice.runtime.native_layers import LayerRunner, NativeLayers
from read_twice.runtime.plan import ReadingPlan
from read_twice.runtime.pretrained import RecurrentPreTrainedModel
from read_twice.runtime.reading import read_by_plan
from read_twice.runtime.snapshot import History, Recording, Snapshot


def newest_columns(name: str, tensor: Tensor | None, like: Tensor, cache: RecurrentCache | None) -> Tensor | None:
    """The part of a per-token argument that describes this call. It may also cover the tokens in the cache."""
    if tensor is None:
        return None
    batch, length = like.shape[:2]
    warm = cache is not None and cache.is_initialized
    fits = tensor.dim() == 2 and (tensor.shape[1] >= length if warm else tensor.shape[1] == length)
    if not fits or tensor.shape[0] not in (1, batch):
        raise ValueError(f"`{name}` has shape {tuple(tensor.shape)}, but the input is {batch} rows of {length} tokens.")
    return tensor[:, tensor.shape[1] - length :].to(like.device).expand(batch, length)


def real_tokens(attention_mask: Tensor | None, like: Tensor, cache: RecurrentCache | None) -> Tensor | None:
    """This call's mask as booleans, or None if nothing is padding."""
    mask = newest_columns("attention_mask", attention_mask, like, cache)
    if mask is None:
        return None
    mask = mask != 0
    return mask if torch.compiler.is_compiling() or not mask.all() else None


def the_input(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("Pass exactly one of `input_ids` and `inputs_embeds`.")
    given, dims = (inputs_embeds, 3) if input_ids is None else (input_ids, 2)
    assert given is not None
    if given.dim() != dims or 0 in given.shape:
        raise ValueError(
            f"The input must be a batch of at least one token, not a tensor of shape {tuple(given.shape)}."
        )
    return given


class RecurrentBackbone(RecurrentPreTrainedModel):
    """Subclasses provide `embed_tokens`, `layers` of `RecurrentBlock`, and `norm`."""

    embed_tokens: nn.Embedding
    layers: Any  # a ModuleList of RecurrentBlock
    norm: nn.Module
    operators: tuple[Operator, ...]  # that its layers use

    def __init__(self, config: RecurrentConfig) -> None:
        super().__init__(config)
        self.limits = Limits(config)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: RecurrentCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        *,
        past_key_values: RecurrentCache | None = None,
        prefix_lengths: Tensor | None = None,
        prefix_mask: Tensor | None = None,
        official_mask: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        reading_plan: ReadingPlan | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast | tuple[Any, ...]:
        """Reads the tokens after whatever `cache` holds, and advances it.

        A model without an encoder ignores the three arguments about the prefix.

        Args:
            input_ids: [batch, length].
            attention_mask: [batch, length], zero at padding, which may be anywhere. It may cover the cache too.
            position_ids: [batch, length]. A restart begins another packed document; they have no other effect.
            cache: the state to continue.
            inputs_embeds: [batch, length, hidden], in place of `input_ids`.
            use_cache: whether to return a new state if none is given. By default, outside training.
            past_key_values: another name for `cache`.
            prefix_lengths: [batch], how many real tokens of each row a JRT's encoder reads, up to `encoder_length`.
            prefix_mask: [batch, length], the same as one flag a token, which also serves packed rows.
            official_mask: [batch, length], the official JRT's mask. It zeroes linear attention's keys and nothing else.
            output_hidden_states: whether to return each layer's input too.
            return_dict: false gives a tuple.
            reading_plan: set by `generate` for a whole prompt, and for TRL when `prefix_mask` flags such prompts.
            **kwargs: what trainers add. `seq_idx` and `cu_seq_lens_q` mark packed documents too.

        Returns:
            `last_hidden_state`, [batch, length, hidden], and `cache`.
        """
        tokens = the_input(input_ids, inputs_embeds)
        layout: Layout | None = kwargs.pop("layout", None)  # a head that takes a loss has made it already
        check_further_arguments(kwargs)
        cache = either_cache(cache, past_key_values)
        if reading_plan is not None:  # which calls this again, for each piece of the prompt
            mask = real_tokens(attention_mask, tokens, None)
            return read_by_plan(self, tokens, mask, prefix_mask, cache, reading_plan, bool(output_hidden_states))
        embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        hidden = multiplied(embeddings, self.config.embedding_multiplier)
        if cache is not None:
            self.accept(cache, hidden.shape[0])
        layout = layout or self.lay_out(hidden, attention_mask, position_ids, cache, kwargs)
        self._check_limits(layout)
        self._place_prefix(layout, cache, prefix_lengths, prefix_mask, official_mask)
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if cache is None and use_cache and not layout.packed:
            cache = self.cache_class()
            self.accept(cache, hidden.shape[0])
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states

        last, all_hidden = self._run_layers(hidden, input_ids, layout, cache, bool(output_hidden_states))
        output = BaseModelOutputWithPast(last_hidden_state=last, hidden_states=all_hidden, cache=cache)
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def _check_limits(self, layout: Layout) -> None:
        is_step_on_a_gpu = layout.length == 1 and not layout.past.is_cpu  # which must not wait for the count
        if self.limits.reach is None or is_step_on_a_gpu or torch.compiler.is_compiling():
            return
        rows, _, lengths = layout.document_spans.unbind(1)
        self.limits.require_readable(int(lengths.max()))
        if not self.training:
            self.limits.warn_beyond_reach(int((layout.past[rows] + lengths).max()))

    def _place_prefix(
        self,
        layout: Layout,
        cache: RecurrentCache | None,
        prefix_lengths: Tensor | None,
        prefix_mask: Tensor | None,
        official_mask: Tensor | None,
    ) -> None:
        """Marks the prefix in a layout. A model with no encoder stays causal, so one collator serves every model."""

    def require_own_kind(self, cache: object) -> None:
        """Refuses another architecture's cache. A Hub repository's copy of this code has its own, equal, class.

        Args:
            cache: what the caller passed as one.
        """
        if getattr(cache, "model_type", None) != self.config.model_type:
            raise TypeError(f"This model needs a {self.cache_class.__name__}, not a {type(cache).__name__}.")

    def accept(self, cache: RecurrentCache, batch: int | None = None) -> None:
        """Refuses a cache that another model wrote, and signs a new one. `forward` does this itself.

        Args:
            cache: the state to continue.
            batch: the rows that it must have, unless it is empty.
        """
        self.require_own_kind(cache)
        if batch is not None and cache.batch_size not in (-1, batch):
            raise ValueError(
                f"The cache has {cache.batch_size} rows and the input has {batch}; match them with the cache's "
                "`batch_repeat_interleave` or `batch_select_indices`."
            )
        cache.sign(self)

    @staticmethod
    def lay_out(
        like: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: RecurrentCache | None,
        further: Mapping[str, Any] | None = None,
    ) -> Layout:
        """Where the real tokens and the documents of a call lie.

        Args:
            like: the ids or the embeddings.
            attention_mask: as in `forward`.
            position_ids: as in `forward`.
            cache: as in `forward`.
            further: `forward`'s `kwargs`.
        """
        batch, length = like.shape[:2]
        before = None if cache is None else cache.snapshot
        past = torch.zeros(batch, dtype=torch.long, device=like.device) if before is None else before.positions
        position_ids = newest_columns("position_ids", position_ids, like, cache)
        mask = real_tokens(attention_mask, like, cache)
        starts = document_starts(further or {}, like)
        layout = Layout(batch, length, past.to(like.device), mask, position_ids, starts)
        if layout.packed and cache is not None:
            raise ValueError(
                "`position_ids` (or `seq_idx`) restart inside a row, which packs several documents, but a cache holds "
                "one document a row. Drop the cache, or mask the padding with `attention_mask`."
            )
        return layout

    def _layer_runner(self, hidden: Tensor, layout: Layout, cache: RecurrentCache | None = None) -> LayerRunner:
        is_elsewhere = cache is not None and cache.snapshot is not None and not cache.snapshot.last_hidden.is_cpu
        if torch.compiler.is_compiling() or not hidden.is_cpu or is_elsewhere:
            return LayerRunner()
        memo = {} if cache is None else cache.memo
        if (native := memo.get(self)) is None:
            native = memo[self] = NativeLayers(self.operators)
        return native if native.serves(hidden, layout) else LayerRunner()

    def _run_layers(
        self, hidden: Tensor, input_ids: Tensor | None, layout: Layout, cache: RecurrentCache | None, keep_all: bool
    ) -> tuple[Tensor, tuple[Tensor, ...] | None]:
        before = None if cache is None else cache.snapshot
        layout.is_recorded = cache is not None and cache.is_croppable
        layout.hands_out_state = cache is not None and not cache.in_transaction
        blank = hidden.new_zeros(layout.batch, hidden.shape[-1])
        if layout.mask is not None:
            hidden = layout.compact(hidden).masked_fill(~layout.real[..., None].to(hidden.device), 0)

        inputs: list[Tensor] = []
        states: list[LayerState] = []
        rewinds: list[Rewind] = []

        runner = self._layer_runner(hidden, layout, cache)
        for index, block in enumerate(self.layers):
            if keep_all:
                inputs.append(hidden)
            hidden, state, rewind = runner.run(block, hidden, layout, None if before is None else before.states[index])
            if cache is not None:
                states.append(state)
            if cache is not None and rewind is not None:
                rewinds.append(rewind)
        runner.finish()
        hidden = self.norm(layout.restore(hidden, blank))
        if layout.mask is not None:  # padding that comes before this call's first real token
            is_early = (layout.mask.cumsum(1) == 0)[..., None].to(hidden.device)
            hidden = torch.where(
                is_early, (blank if before is None else before.last_hidden)[:, None].to(hidden), hidden
            )

        if cache is not None:
            finished = _FinishedCall(before, layout, input_ids, hidden, rewinds)
            recording = Recording(layout.length, finished.rewound) if layout.is_recorded else None
            cache.commit(finished.snapshot(layout, layout.length, states), recording)
        return hidden, (*(layout.restore(given, blank) for given in inputs), hidden) if keep_all else None


class _FinishedCall:
    """A forward call whose layers have run. It gives the cache's contents after all its columns, or after fewer."""

    def __init__(
        self, before: Snapshot | None, layout: Layout, input_ids: Tensor | None, hidden: Tensor, rewinds: list[Rewind]
    ) -> None:
        self.before = before
        self.layout = layout
        self.input_ids = input_ids
        self.hidden = hidden
        self.rewinds = rewinds
        device = layout.past.device
        if before is None:
            self.history = History.empty(layout.batch, device)
            self.prefix = torch.zeros_like(layout.past) if layout.prefix is None else layout.prefix[:, 2]
        else:
            self.history = before.history.to(device)
            self.prefix = before.prefix.to(device)

    def snapshot(self, part: Layout, columns: int, states: list[LayerState]) -> Snapshot:
        """`part` is the layout of the first `columns` columns, and `states` are those after them."""
        history = self.history.extended(self.input_ids, part.mask, part.length)
        history = history._replace(columns=self.history.columns + columns)
        last_hidden = self.hidden[:, columns - 1].to(torch.float32, copy=True)
        return Snapshot(tuple(states), part.past + part.row_lengths, self.prefix, last_hidden, history)

    def rewound(self, columns: int) -> Snapshot | None:
        if columns == 0:
            return self.before
        part = self.layout.shortened(columns)
        if bool((part.past + part.row_lengths < self.prefix).any()):
            raise ValueError("Cannot crop inside the prefix: the encoder has seen all of it. Read the text again.")
        return self.snapshot(part, columns, [rewind(part) for rewind in self.rewinds])
