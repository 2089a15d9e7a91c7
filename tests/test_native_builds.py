"""Every instruction set that this processor runs, and AVX-512's tile sizes on one that does not."""

import importlib.util
import shutil
import subprocess
import sysconfig

import pytest
import torch
from helpers import ROOT, close
from kernel_cases import ATTENTION_CASES, SCAN_CASES, attention_inputs, scan_inputs

from read_twice.kernels import extension
from read_twice.kernels.prefix_attention.op import PREFIX_ATTENTION
from read_twice.kernels.ssd_scan.op import SSD_SCAN


def check_build(module, monkeypatch):
    monkeypatch.setattr(extension, "builds", lambda: {"under test": module})
    cases = [(PREFIX_ATTENTION, attention_inputs(**case)) for case in ATTENTION_CASES]
    for operator, args in cases + [(SSD_SCAN, scan_inputs(**case)) for case in SCAN_CASES]:
        for found, expected in zip(operator.kernels["cpu"](*args), operator.kernels["reference"](*args), strict=True):
            close(found, expected)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", list(extension.builds()))
def test_each_build_matches_the_reference(name, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    check_build(extension.builds()[name], monkeypatch)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_sixteen_lanes_match_the_reference(tmp_path, monkeypatch):
    library, source = tmp_path / "wide.so", ROOT / "src/read_twice/kernels/csrc/module.cpp"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Wall", "-Werror", "-Wno-psabi", "-Wno-unknown-pragmas"]
    defines = ["-DVECTOR_LANES=16", "-DMODULE_INIT=PyInit_wide", f"-I{sysconfig.get_path('include')}"]
    subprocess.run(["g++", *flags, *defines, source, "-o", library], check=True)
    spec = importlib.util.spec_from_file_location("wide", library)
    check_build(importlib.util.module_from_spec(spec), monkeypatch)
