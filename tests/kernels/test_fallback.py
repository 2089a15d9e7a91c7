"""A fast kernel that fails is replaced by the torch path; an error that is not the kernel's disables nothing."""

import sys
from unittest import mock

import pytest
import torch
from helpers import close, tiny, tokens
from kernel_cases import attention_inputs, scan_inputs

from read_twice.cli.main import main
from read_twice.kernels import dispatch, extension
from read_twice.kernels.layer_ops.op import LAYER_STEPS
from read_twice.kernels.prefix_attention import op as attention
from read_twice.kernels.ssd_scan import op as ssd

pytestmark = pytest.mark.skipif(not extension.builds(), reason="the native extension is not built")
SCAN, CPU = ssd.SSD_SCAN, torch.device("cpu")
USUAL_LENGTH = 9  # of `scan_inputs`, and never of the first-use check


@pytest.fixture(autouse=True)
def nothing_is_remembered(monkeypatch):
    monkeypatch.delenv(dispatch.VARIABLE, raising=False)
    for operator in (SCAN, attention.PREFIX_ATTENTION):
        monkeypatch.setattr(operator, "_faults", {})
        monkeypatch.setattr(operator, "_warnings", {})


@pytest.fixture
def sabotage(monkeypatch):
    """Spoils the scan's native kernel `when(x)`, with an error or a factor. Returns the shapes of x that reach it."""

    def install(fault, when=lambda x: True, backward=False):
        table, shapes = SCAN.backwards if backward else SCAN.kernels, []
        real = table["cpu"]

        def kernel(*args):
            x = args[0][0] if backward else args[0]
            shapes.append(x.shape)
            if when(x) and isinstance(fault, Exception):
                raise fault
            return tuple(part * fault if part is not None and when(x) else part for part in real(*args))

        monkeypatch.setitem(table, "cpu", kernel)
        return shapes

    return install


def after_the_check(x):
    return x.shape[1] == USUAL_LENGTH


def train(**sizes):
    args = scan_inputs(**sizes)
    leaves = [arg.requires_grad_() for arg in args[:-1]]
    outputs = ssd.scan(*args)[0], SCAN.kernels["torch"](*args)[1]
    found, expected = ([output, *torch.autograd.grad(output.square().sum(), leaves)] for output in outputs)
    for a, b in zip(found, expected, strict=True):
        close(a, b)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("fault", "when", "words"),
    [
        (ValueError("no C compiler"), lambda x: True, "failed with ValueError: no C compiler"),
        (Exception("out of resource: shared memory"), after_the_check, "failed with Exception: out of resource"),
        (1.1, lambda x: True, "disagrees"),
        (torch.nan, lambda x: True, "disagrees"),
    ],
)
def test_a_failure_warns_once_and_is_remembered_for_its_shape(fault, when, words, backward, sabotage):
    shapes = sabotage(fault, lambda x: x.shape[3] > 10 and when(x), backward)
    with pytest.warns(UserWarning, match=words) as warned:
        for width in (11, 12):
            train(width=width)
        shapes.clear()
        train(width=11, length=5, batch=1)
        assert not shapes
        train(width=10)
    assert len(warned) == 1
    assert ("backward" in str(warned[0].message)) == backward
    assert shapes[-1] == (2, USUAL_LENGTH, 4, 10)
    assert SCAN.choose(CPU)[0] == ("cpu" if backward else "torch")


def test_attention_is_checked_at_its_own_widths(monkeypatch):
    def wrong_at_five(q, k, *rest):
        return tuple(part * (2 if k.shape[3] == 5 else 1) for part in attention.attend_native(q, k, *rest))

    monkeypatch.setitem(attention.PREFIX_ATTENTION.kernels, "cpu", wrong_at_five)
    args = attention_inputs(dim=5)
    with pytest.warns(UserWarning, match="disagrees"):
        close(attention.attend(*args[:3], args[3:5])[0], attention.attend_reference(*args)[2])


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("when", [lambda x: True, after_the_check])
def test_a_forced_back_end_fails_with_its_cause(when, backward, sabotage, monkeypatch):
    monkeypatch.setenv(dispatch.VARIABLE, "cpu")
    sabotage(cause := OSError("the card is too old"), when, backward)
    with pytest.raises(dispatch.BackendError, match="too old") as caught:
        train()
    assert caught.value.__cause__ is cause


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), MemoryError(), RuntimeError("[CUDA]: out of memory")])
@pytest.mark.parametrize("when", [lambda x: True, after_the_check])
def test_running_out_of_memory_disables_nothing(error, when, sabotage):
    is_full = True
    shapes = sabotage(error, lambda x: is_full and when(x))
    with pytest.raises(type(error)):
        ssd.scan(*scan_inputs())
    is_full = False
    ssd.scan(*scan_inputs(length=5))
    assert shapes[-1][1] == 5


def test_bad_arguments_disable_nothing(sabotage, recwarn):
    shapes = sabotage(RuntimeError("a tensor is on another device"), after_the_check)
    x, dt, *rest = scan_inputs()
    with pytest.raises(RuntimeError, match="meta"):  # the torch path's own complaint
        ssd.scan(x, dt.to("meta"), *rest)
    with pytest.raises(ValueError, match="outside the batch"):  # which the torch path would not notice
        ssd.scan(*scan_inputs(length=8, spans=[[0, 5, 5]]))
    ssd.scan(*scan_inputs(length=5))
    assert shapes[-1][1] == 5
    assert not recwarn


def test_tensors_without_storage_fall_back_and_disable_nothing():
    x, *rest = scan_inputs()
    expected = ssd.scan(x, *rest)[0]
    with pytest.warns(UserWarning, match="slower torch path"):
        close(torch.vmap(lambda x: ssd.scan(x, *rest)[0])(x[None])[0], expected)
    assert SCAN.choose(CPU)[0] == "cpu"


def test_a_compiled_call_falls_back(sabotage):
    sabotage(RuntimeError("launch failed"), after_the_check)
    args = scan_inputs()
    with pytest.warns(UserWarning, match="launch failed"):
        close(torch.compile(ssd.scan, fullgraph=True, backend="eager")(*args)[0], SCAN.kernels["torch"](*args)[1])


def test_a_triton_that_cannot_be_imported_falls_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "read_twice.kernels.ssd_scan.triton_launch", None)
    monkeypatch.setitem(SCAN.kernels, "cpu", SCAN.kernels["triton"])
    with pytest.warns(UserWarning, match="ModuleNotFoundError"):
        train()


def test_info_reports_a_failure(sabotage, capsys):
    sabotage(RuntimeError("no C\ncompiler"))
    assert main(["info"]) == 0
    assert "scan on cpu: torch (the cpu kernel failed with RuntimeError: no C compiler)" in capsys.readouterr().out


@pytest.mark.parametrize("kernel", ["norm", "conv", "linear"])
def test_a_layers_small_step_falls_back_with_one_warning(kernel, monkeypatch):
    model, ids = tiny("jrt"), tokens(1, 5)

    def run():
        with torch.no_grad():
            return model(ids, prefix_lengths=[3]).logits

    expected = run()
    for name in ("_faults", "_warnings"):
        monkeypatch.setattr(LAYER_STEPS, name, dict(getattr(LAYER_STEPS, name)))
    monkeypatch.setattr(extension.load(), kernel, broken := mock.Mock(side_effect=SystemError("broken")))
    with pytest.warns(UserWarning, match="slower torch path.*broken") as warned:
        close(run(), expected)
    assert len(warned) == broken.call_count == 1
