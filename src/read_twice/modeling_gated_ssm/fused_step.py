"""The CPU decode step of a Mamba-2 block as one native call, taken only where it would skip nothing."""

import math
from typing import Any

from torch import Tensor, nn

from read_twice.core.layers import RMSNorm, ShortConv, is_stock
from read_twice.core.layout import Layout
from read_twice.kernels.layer_ops.native import MAX_STREAMED_ROWS, UnreadableError, ssm_step_native
from read_twice.kernels.layer_ops.op import is_plain_inference, runs_natively
from read_twice.kernels.spans import States
from read_twice.kernels.ssd_scan.op import SSD_SCAN
from read_twice.modeling_gated_ssm.mixer import GateBias, SSMMixer

PARTS = {"in_proj": nn.Linear, "conv1d": ShortConv, "gate_bias": GateBias, "norm": RMSNorm, "out_proj": nn.Linear}


def fused_step(block: Any, hidden: Tensor, layout: Layout, state: States) -> tuple[Tensor, ...] | None:
    """The block's outputs, or None if an adapter, a hook, a gradient or the input needs the modules to run.

    It reads modules' own dictionaries, because `nn.Module.__getattr__` would cost more than all the checks.
    """
    if not (state and layout.length == 1 and type(hidden) is Tensor and hidden.is_cpu and is_plain_inference()):
        return None
    if layout.is_native_step is None:  # the same for every layer
        is_step = layout.spans is None and layout.rewinds is None and layout.batch <= MAX_STREAMED_ROWS
        layout.is_native_step = is_step and runs_natively(hidden) and SSD_SCAN.choose(hidden.device)[0] == "cpu"
    if not layout.is_native_step:
        return None
    norm, mixer = block._modules["norm"], block._modules["mixer"]
    if not (is_stock(norm, RMSNorm) and is_stock(mixer, SSMMixer)):
        return None
    parts = [mixer._modules[name] for name in PARTS]
    if not all(map(is_stock, parts, PARTS.values())):
        return None
    into, conv, gate, gated_norm, out = (part._parameters for part in parts)
    parameters = (
        norm._parameters["weight"], into["weight"], into["bias"], conv["weight"], conv["bias"], gate["A_log"],
        gate["dt_bias"], mixer._parameters["D"], gated_norm["weight"], out["weight"], out["bias"],
    )  # fmt: skip
    numbers = norm.eps, parts[3].eps, *(parts[2].time_step_limit or (0.0, math.inf))
    try:
        output, *state_after = ssm_step_native(hidden, state[0], state[1], parameters, mixer.groups, numbers)
    except UnreadableError:  # quantised or sharded
        return None
    return output if block.residual_in_fp32 else output.to(hidden.dtype), *state_after
