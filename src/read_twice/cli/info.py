"""Show which back end each operator would use, and why."""

import argparse

import torch
import transformers

from read_twice import __version__
from read_twice.kernels.delta_rule.op import DELTA_RULE
from read_twice.kernels.extension import builds
from read_twice.kernels.prefix_attention.op import PREFIX_ATTENTION
from read_twice.kernels.ssd_scan.op import SSD_SCAN
from read_twice.kernels.window_attention.full import FULL_ATTENTION
from read_twice.kernels.window_attention.op import WINDOW_ATTENTION


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has none."""


def run(args: argparse.Namespace) -> None:
    print(f"read-twice {__version__}, torch {torch.__version__}, transformers {transformers.__version__}")
    native = "not built"
    if builds():
        name, module = next(iter(builds().items()))
        native = f"{name}, {torch.get_num_threads()} threads" if module.is_multithreaded() else f"{name}, no OpenMP"
    print(f"native CPU kernels: {native}")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    for device in [torch.device("cpu"), *([accelerator] if accelerator else [])]:
        for operator in (PREFIX_ATTENTION, SSD_SCAN, DELTA_RULE, WINDOW_ATTENTION, FULL_ATTENTION):
            backend, reason, _ = operator.choose(device)
            print(f"{operator.name} on {device.type}: {backend} ({reason})")
