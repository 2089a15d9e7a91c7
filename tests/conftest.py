import atexit
import gc
import importlib.util
import os
import shutil
import subprocess
import sysconfig
import warnings
from unittest import mock

import pytest
import torch
from filelock import FileLock

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

from helpers import CPU_BACKENDS, KINDS, ROOT, TRITON, folder_of_all_workers, tiny
from mock_hub import in_place_of_the_hub

from read_twice.documents import embedder
from read_twice.kernels import dispatch, extension
from read_twice.support.dependencies import warn_if_untested


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Long tests go first, so that the workers finish together."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


def pytest_collection_finish():
    """Every Trainer run collects garbage, and a walk over all that torch defines takes longer than its steps."""
    with warnings.catch_warnings():  # given once, it would fail whichever test forbids warnings and comes first
        warnings.simplefilter("ignore")
        warn_if_untested()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings report the frozen objects as leaks


def force(name, monkeypatch):
    if name == "cpu" and not extension.builds() and not os.environ.get("CI"):
        pytest.skip("the native extension is not built")
    if name == "triton":
        pytest.importorskip("triton")
        if not torch.cuda.is_available():  # the interpreter would take longer over each shape's check than its test
            monkeypatch.setattr(dispatch.Operator, "_fault", lambda *_: None)
    monkeypatch.setenv(dispatch.VARIABLE, name)
    return name


# Whole models are too slow under Triton's interpreter, so without a GPU only the tests that ask for it get Triton.
@pytest.fixture(params=[*CPU_BACKENDS, *([TRITON] if torch.cuda.is_available() else [])])
def backend(request, monkeypatch):
    """Forces each back end in turn. Triton runs under its interpreter, or on the GPU if there is one."""
    on_gpu = request.param == "triton" and torch.cuda.is_available()
    if on_gpu and "device" not in request.fixturenames:
        pytest.skip("this test keeps its tensors on the CPU")
    return force(request.param, monkeypatch)


@pytest.fixture
def device(backend):
    return torch.device("cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture(params=KINDS)
def model(request):
    return tiny(request.param)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback, and `tmp_path` as the current folder."""
    with in_place_of_the_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def no_default_embedder():
    """Tests download nothing for it, and BM25 alone decides what they select. tests/selection turns it on."""
    with mock.patch.object(embedder, "DEFAULT_EMBEDDER", None):
        yield


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    dispatch.warn_once.cache_clear()


@pytest.fixture(scope="session")
def wide_build(tmp_path_factory):
    """The CPU kernels with AVX-512's vector and tile sizes, in instructions that any processor runs."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    library, source = (
        folder_of_all_workers(tmp_path_factory) / "wide.so",
        ROOT / "src/read_twice/kernels/csrc/module.cpp",
    )
    flags = ["-std=c++17", "-O0", "-shared", "-fPIC", "-Wall", "-Werror", "-Wno-psabi", "-Wno-unknown-pragmas"]
    defines = ["-DVECTOR_LANES=16", "-DMODULE_INIT=PyInit_wide", f"-I{sysconfig.get_path('include')}"]
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            subprocess.run(["g++", *flags, *defines, source, "-o", library], check=True)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("wide", library))


@pytest.fixture(params=[*extension.builds(), "16 lanes"])
def build(request, monkeypatch):
    """Each build of the native kernels in turn, on three threads."""
    module = request.getfixturevalue("wide_build") if request.param == "16 lanes" else extension.builds()[request.param]
    monkeypatch.setattr(extension, "builds", lambda: {request.param: module})
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
