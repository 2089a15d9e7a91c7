import json
import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, close
from kernel_cases import attention_inputs, scan_inputs

from read_twice.kernels.prefix_attention.op import PREFIX_ATTENTION
from read_twice.kernels.ssd_scan.op import SSD_SCAN

pytest.importorskip("triton")
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}


@pytest.mark.parametrize(
    ("capability", "dtype", "width"), [(80, "bfloat16", 112), (80, "float32", 64), (90, "bfloat16", 64)]
)
def test_kernels_compile_once_for_all_lengths(capability, dtype, width):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tests" / "compile_triton.py", str(capability), dtype, str(width)]
    reports = [json.loads(line) for line in subprocess.check_output(command, env=environment, text=True).splitlines()]
    assert len({report["kernel"] for report in reports}) == 10
    for report in reports:
        assert report["shared"] <= SHARED_MEMORY[capability], report
        assert report["tensor_cores"] or "step" in report["kernel"] or "state_gradients" in report["kernel"], report
        assert report["stack"] == 0 or capability != 90 or "gradients" in report["kernel"], report


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU with 10 GB free")
def test_offsets_past_two_to_the_31():
    for operator, args, place in ((PREFIX_ATTENTION, attention_inputs(70, 1), 2), (SSD_SCAN, scan_inputs(70, 1), 0)):
        args = [None if arg is None else arg.cuda() for arg in args]
        expected, values = operator.kernels["triton"](*args), args[place]
        wide = values.new_empty(1, 70, 2**25)[..., : values[0, 0].numel()].unflatten(2, values.shape[2:])
        args[place] = wide.copy_(values)
        for found, wanted in zip(operator.kernels["triton"](*args), expected, strict=True):
            close(found, wanted)
        del wide, args
