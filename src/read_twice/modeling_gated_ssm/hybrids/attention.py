"""One token a row through an attention layer, as two native calls with the cache's own update between them."""

from typing import Any

import torch
from torch import Tensor

from read_twice.kernels.extension import addresses, load, new_floats, packed
from read_twice.kernels.layer_ops.native import MAX_STREAMED_ROWS, NativeDense, UnreadableError, native_weights
from read_twice.kernels.spans import check_shapes
from read_twice.modeling_gated_ssm.hybrids.backbone import Fast
from read_twice.modeling_gated_ssm.hybrids.layers import HybridParts, may_run


class FastAttention(Fast):
    """One like Llama's, with or without rotary positions. Falcon-H1's also multiplies its keys."""

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        if args or not self._is_a_plain_step(kwargs):
            return super().forward(*args, **kwargs)
        hidden = kwargs["hidden_states"]
        this = vars(self)
        dense = HybridParts().dense
        try:
            inputs = tuple(dense(self, name, hidden.shape[2]) for name in ("q_proj", "k_proj", "v_proj"))
            output = dense(self, "o_proj", inputs[0][-1], hidden.shape[2])
        except UnreadableError:
            return super().forward(**kwargs)
        queries, keys, values = self._heads(hidden, inputs, kwargs.get("position_embeddings"))
        keys, values = kwargs["cache"].update(keys, values, this["layer_idx"], kwargs=kwargs)
        return self._attend(queries, keys, values, kwargs.get("attention_mask"), output).to(hidden.dtype), None

    def _is_a_plain_step(self: Any, arguments: dict[str, Any]) -> bool:
        hidden = arguments["hidden_states"]
        mask = arguments.get("attention_mask")
        return (
            hidden.shape[1] == 1
            and may_run(hidden)
            and len(hidden) <= MAX_STREAMED_ROWS
            and arguments.get("cache") is not None
            and not (self.training or arguments.get("output_attentions"))
            and self.config._attn_implementation == "sdpa"
            and (mask is None or (mask.dtype == torch.bool and mask.shape[:-1] == (len(hidden), 1, 1)))
        )

    def _heads(
        self, hidden: Tensor, projections: tuple[NativeDense, ...], rotation: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each [batch, heads, 1, width]: the queries in float32, and the keys and values in the model's type."""
        rows = packed(hidden)
        batch = len(hidden)
        width = vars(self)["head_dim"]
        heads = [new_floats((batch, outputs // width, 1, width)) for *_, outputs in projections]
        tables = [] if rotation is None else [table.contiguous() for table in rotation]
        turned, is_shared = (tables[0].shape[-1], len(tables[0]) == 1) if tables else (0, True)
        if turned > width or any(projection[-1] % width for projection in projections):
            raise ValueError(f"This layer's projections or rotary tables do not fit heads of width {width}.")
        cos, sin = [native_weights(table, turned * (1 if is_shared else batch)) for table in tables] or (None, None)
        q, k, v = projections
        load().attention_inputs(
            **addresses(x=rows, queries=heads[0], keys=heads[1], values=heads[2]),
            q=q, k=k, v=v, cos=cos, sin=sin, turned=turned, table_stride=0 if is_shared else turned, head_dim=width,
            key_multiplier=vars(self).get("key_multiplier", 1.0), batch=batch, threads=torch.get_num_threads(),
        )  # fmt: skip
        return heads[0], heads[1].to(hidden.dtype), heads[2].to(hidden.dtype)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, dense: NativeDense) -> Tensor:
        batch, heads, _, width = queries.shape
        length = keys.shape[2]
        groups = heads // vars(self)["num_key_value_groups"]
        shape = batch, groups, length, width
        check_shapes(keys=(keys, shape), values=(values, shape), attention_mask=(mask, (batch, 1, 1, length)))
        keys = keys.contiguous()
        values = values.contiguous()
        mask = None if mask is None else mask.cpu().contiguous()
        output = new_floats((batch, 1, dense[-1]))
        load().attention_step(
            **addresses(visible=mask, queries=queries, out=output), out_projection=dense,
            keys=native_weights(keys, keys.numel()), values=native_weights(values, keys.numel()),
            groups=groups, length=length, head_dim=width, scaling=vars(self)["scaling"],
            batch=batch, threads=torch.get_num_threads(),
        )  # fmt: skip
        return output
