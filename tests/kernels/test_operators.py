"""Every back end against the reference, and the reference against the papers' closed forms."""

import sys
from unittest import mock

import pytest
import torch
from helpers import CPU_BACKENDS, TRITON, close
from kernel_cases import ATTENTION_CASES, DELTA_CASES, SCAN_CASES, attention_inputs, delta_inputs, scan_inputs

from read_twice.kernels import dispatch
from read_twice.kernels.delta_rule import op as delta
from read_twice.kernels.delta_rule.reference import delta_reference
from read_twice.kernels.prefix_attention import features
from read_twice.kernels.prefix_attention import op as attention
from read_twice.kernels.prefix_attention.reference import attend_reference
from read_twice.kernels.ssd_scan import op as ssd
from read_twice.kernels.ssd_scan.reference import scan_reference


def run_attention(q, k, v, sums, norms, log_decay, spans):
    if q is None:
        return attention.absorb(k, v, (sums, norms), spans, log_decay)
    output, state = attention.attend(q, k, v, (sums, norms), spans, log_decay)
    return *state, output


def run_scan(*args):
    return ssd.scan(*args)[::-1]


def run_delta(*args):
    return delta.delta_rule(*args)[::-1]


def compare(run, reference, args, device, constants=()):
    """Outputs, final states and every gradient."""
    results = []
    for function, place in ((run, device), (reference, "cpu")):
        inputs = [None if arg is None else arg.detach().to(place) for arg in args]
        variables = [x for i, x in enumerate(inputs) if x is not None and i not in constants]
        leaves = [x.requires_grad_() for x in variables if x.is_floating_point()]
        outputs = function(*inputs)
        generator = torch.Generator().manual_seed(1)
        loss = sum((output.cpu() * torch.randn(output.shape, generator=generator)).sum() for output in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, leaves)])
        assert all(arg is None or torch.equal(arg, x.cpu()) for arg, x in zip(args, inputs, strict=True))
    for found, expected in zip(*results, strict=True):
        close(found.cpu(), expected)


@pytest.fixture(autouse=True)
def fresh_memory_holds_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


fast = pytest.mark.parametrize("backend", ["torch", "cpu", TRITON], indirect=True)
every = pytest.mark.parametrize("backend", [*CPU_BACKENDS, TRITON], indirect=True)


@fast
@pytest.mark.parametrize("case", ATTENTION_CASES, ids=str)
def test_attention_matches_the_reference(case, backend, device):
    compare(run_attention, attend_reference, attention_inputs(**case), device, constants=[5])


@fast
@pytest.mark.parametrize(
    "case", [{"length": 1}, {"length": 1, "spans": [[0, 0, 0], [1, 0, 1]]}, {"length": 5}], ids=str
)
def test_grouped_queries_share_a_state(case, backend, device):
    def grouped(q, k, v, sums, norms, _, spans):
        output, state = attention.attend_grouped(q, k, v, (sums, norms), spans)
        return *state, output

    def in_turn(q, *others):
        first, second = (attend_reference(q[:, :, start::2], *others) for start in (0, 1))
        return *first[:2], torch.stack([first[2], second[2]], dim=3).flatten(2, 3)

    compare(grouped, in_turn, (torch.randn(2, case["length"], 6, 3), *attention_inputs(**case)[1:]), device)


@fast
@pytest.mark.parametrize("case", SCAN_CASES, ids=str)
def test_scan_matches_the_reference(case, backend, device):
    compare(run_scan, scan_reference, scan_inputs(**case), device)


@fast
@pytest.mark.parametrize("case", DELTA_CASES, ids=str)
def test_the_delta_rule_matches_the_reference(case, backend, device):
    if backend == "triton" and (device.type != "cuda" or "triton" not in delta.DELTA_RULE.kernels):
        pytest.skip("needs a GPU and flash-linear-attention")
    compare(run_delta, delta_reference, delta_inputs(**case), device)


@pytest.mark.parametrize("case", DELTA_CASES, ids=str)
def test_each_build_of_the_delta_rule_matches_the_reference(case, build):
    args = delta_inputs(**case)
    for found, expected in zip(delta.delta_native(*args), delta_reference(*args), strict=True):
        close(found, expected)


def test_the_delta_rule_replaces_what_a_key_held():
    key = torch.tensor([0.6, 0.8]).expand(1, 2, 1, 2)
    values = torch.tensor([[1.0, 2.0, 3.0], [7.0, -1.0, 0.5]]).view(1, 2, 1, 3)
    no_decay, fully = torch.zeros(1, 2, 1), torch.ones(1, 2, 1)
    close(delta_reference(key, key, values, no_decay, fully, torch.randn(1, 1, 2, 3), None)[1], values)


@pytest.mark.parametrize("case", [DELTA_CASES[0], *DELTA_CASES[-2:]], ids=str)
def test_flash_linear_attention_is_given_whole_sequences_end_to_end(case, monkeypatch):
    """Its kernels need a GPU, so the reference stands in for them, under their signature."""

    def kernel(q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens):
        spans = None
        if cu_seqlens is not None:
            assert len(v) == 1
            assert cu_seqlens.diff().all()
            spans = torch.stack([0 * cu_seqlens[1:], cu_seqlens[:-1], cu_seqlens.diff()], dim=1)
        return delta_reference(q * scale, k, v, g, beta, initial_state, spans)[::-1]

    stand_in = mock.Mock(chunk_gated_delta_rule=kernel, fused_recurrent_gated_delta_rule=kernel)
    monkeypatch.setitem(delta.DELTA_RULE.kernels, "triton", delta.delta_triton)
    monkeypatch.setattr(delta.DELTA_RULE, "_faults", {})
    monkeypatch.setattr(dispatch, "_obstacle", lambda *_: None)
    monkeypatch.setattr(dispatch, "CHECKED_LENGTHS", (1, 5))
    monkeypatch.setenv(dispatch.VARIABLE, "triton")
    with mock.patch.dict(sys.modules, {"fla.ops.gated_delta_rule": stand_in}):
        sys.modules.pop("read_twice.kernels.delta_rule.triton_fla", None)
        compare(run_delta, delta_reference, delta_inputs(**case), "cpu")


@every
def test_prefix_attention_is_the_papers_equation(backend, device):
    q, k, v, *_ = attention_inputs(length=20, dim=4, width=6)
    k_enc, v_enc = torch.randn(2, 7, 3, 4), torch.randn(2, 7, 3, 6)
    z = torch.einsum("bthf,bshf->bhts", q, torch.cat([k_enc, k], dim=1)).double() / 2
    weights = (1 + z + z**2 / 2).tril(diagonal=7)
    expected = torch.einsum(
        "bhts,bshd->bthd", weights / weights.sum(-1, keepdim=True), torch.cat([v_enc, v], 1).double()
    )
    state = attention.absorb(k_enc.to(device), v_enc.to(device), attention.empty_state(2, 3, 4, 6, device))
    close(attention.attend(q.to(device), k.to(device), v.to(device), state)[0].cpu(), expected.float())


def test_the_scan_is_masked_attention():
    x, dt, rate, b, c, skip, state, _ = scan_inputs(length=20, groups=1)
    elapsed = (dt * rate).cumsum(1).mT.double()
    weights = (elapsed[..., None, :] - elapsed[..., None]).exp().tril() * torch.einsum("btgn,bsgn->bgts", c, b)
    expected = torch.einsum("bhts,bshp->bthp", weights.float(), x * dt[..., None]) + skip[:, None] * x
    close(scan_reference(x, dt, rate, b, c, skip, state * 0, None)[1], expected)


@fast
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [1, 80])
def test_narrow_inputs_keep_float32_states(dtype, length, backend, device):
    for run, reference, args, narrow in (
        (run_attention, attend_reference, attention_inputs(length=length), (0, 1, 2)),
        (run_scan, scan_reference, scan_inputs(length=length), (0, 3, 4)),
        (run_delta, delta_reference, delta_inputs(length=length), (0, 1, 2)),
    ):
        args = [arg.to(dtype) if i in narrow else arg for i, arg in enumerate(args)]
        *states, output = run(*(None if arg is None else arg.to(device) for arg in args))
        assert output.dtype == dtype
        assert all(state.dtype == torch.float32 for state in states)
        for found, expected in zip([*states, output], reference(*args), strict=True):
            close(found.float().cpu(), expected.float(), 2e-2)


@fast
@pytest.mark.parametrize("rate", [0.0, 1e-30, 1e4, 1e30])
def test_extreme_decays_stay_finite(rate, backend, device):
    args = list(scan_inputs(length=70, batch=1, heads=2))
    args[2] = torch.full_like(args[2], rate)
    inputs = [arg.to(device).requires_grad_() for arg in args[:-1]]
    state, output = run_scan(*inputs, None)
    close(output.cpu(), scan_reference(*args)[1], 1e-3)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(output.sum() + state.sum(), inputs))


@fast
def test_strided_views_match_their_copies(backend, device):
    def scattered(tensor):
        if tensor is None:
            return None
        backwards = list(reversed(range(tensor.dim())))
        return tensor.to(device).permute(backwards).repeat_interleave(2, 0)[::2].permute(backwards)

    def sliced(tensor):
        if tensor is None or tensor.dim() != 4 or tensor.shape[1] != 30:
            return None if tensor is None else tensor.to(device)
        wide = torch.cat([tensor.flatten(2)] * 2, dim=2).to(device)
        return wide[..., : wide.shape[2] // 2].unflatten(2, tensor.shape[2:])

    for run, reference, args in (
        (run_attention, attend_reference, attention_inputs(length=30)),
        (run_scan, scan_reference, scan_inputs(length=30)),
        (run_delta, delta_reference, delta_inputs(length=30)),
    ):
        for view in (scattered, sliced):
            for found, expected in zip(run(*map(view, args)), reference(*args), strict=True):
                close(found.cpu(), expected)


def test_mismatched_shapes_are_named():
    q, k, v, sums, norms, *_ = attention_inputs()
    with pytest.raises(ValueError, match="`sums` has shape"):
        attention.attend(q, k, v, (sums[:, :, 1:], norms))
    x, dt, *rest = scan_inputs()
    with pytest.raises(ValueError, match="`dt` has shape"):
        ssd.scan(x, dt[:, 1:], *rest)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("span", [[2, 0, 1], [0, 5, 5], [0, -1, 1], [0, 3, -1]])
def test_native_code_never_sees_a_span_outside_the_batch(span, backend):
    with pytest.raises(ValueError, match="outside the batch"):
        ssd.scan(*scan_inputs(length=9, spans=[span]))


def test_forcing_a_back_end_that_cannot_run_fails(monkeypatch):
    monkeypatch.setattr(dispatch, "builds", dict)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for name, message in (("cpu", "not built"), ("triton", "triton"), ("fast", "choose from")):
        monkeypatch.setenv(dispatch.VARIABLE, name)
        with pytest.raises((RuntimeError, ValueError), match=message):
            ssd.scan(*scan_inputs())


def test_falling_back_warns_once(monkeypatch, recwarn):
    monkeypatch.setattr(dispatch, "builds", dict)
    args = scan_inputs()
    for _ in range(3):
        close(ssd.scan(*args)[0], scan_reference(*args)[1])
    assert ["slower torch path" in str(warning.message) for warning in recwarn] == [True]


@pytest.mark.parametrize("backend", ["torch", "cpu", TRITON], indirect=True)
def test_no_tokens_pass_the_states_gradient_through(backend, device):
    for run, args, places in ((run_attention, attention_inputs(0), (3, 4)), (run_scan, scan_inputs(0), (6,))):
        args = [None if arg is None else arg.to(device).requires_grad_() for arg in args]
        *states, _ = run(*args)
        seeds = [torch.randn_like(state) for state in states]
        for found, expected in zip(torch.autograd.grad(states, [args[i] for i in places], seeds), seeds, strict=True):
            close(found, expected)


@fast
def test_nan_in_padding_reaches_no_gradient(backend, device):
    def poisoned(x, dt, rate, b, c, *rest):
        hole = torch.tensor([0.0] * 6 + [torch.nan] * 3, device=device)[:, None]
        return run_scan(x + hole[..., None], dt + hole, rate, b + hole[..., None], c + hole[..., None], *rest)

    compare(poisoned, scan_reference, scan_inputs(batch=1, heads=2, spans=[[0, 0, 6]]), device)


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_a_table_made_for_compiled_code_is_not_kept(backend, monkeypatch):
    def reads_the_table(*args):  # as the Triton kernels do
        tables.append(features.feature_table(3, torch.device("cpu")))
        return attend_reference(*args)

    tables, args = [], attention_inputs(length=1)
    monkeypatch.setattr(features, "_feature_tables", {})
    monkeypatch.setitem(attention.PREFIX_ATTENTION.kernels, "torch", reads_the_table)
    for run in (attention._opaque, run_attention, attention._opaque):
        run(*args)
    assert tables[0] is not tables[1]
    assert tables[1] is tables[2]


@every
def test_first_use_under_inference_mode_does_not_break_training(backend, device):
    args = [None if arg is None else arg.to(device) for arg in attention_inputs(dim=5)]
    with torch.inference_mode():
        run_attention(*args)
    compare(run_attention, attend_reference, attention_inputs(dim=5), device)
