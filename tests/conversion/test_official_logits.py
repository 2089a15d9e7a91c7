"""Our logits against those of the official code, on random weights in the official formats."""

import pytest
import torch
from helpers import CPU_BACKENDS, FIXTURES, load_fixture
from safetensors.torch import load_file

CASES = [
    (folder.name, int(key.rpartition("_")[2]))
    for folder in sorted(FIXTURES.iterdir())
    for key in load_file(folder / "expected.safetensors")
    if key.startswith("logits_")
]
# Triton's interpreter is slow, so it gets one case of each checkpoint: with single steps, where there is one.
TRITON_CASES = [("jrt-tiny", 11), ("based-tiny", 7), ("based-decay-tiny", 5), ("mamba2-tiny", 7)]
RUNS = [(backend, *case) for backend in CPU_BACKENDS for case in CASES]
RUNS += [pytest.param("triton", *case, marks=pytest.mark.triton) for case in TRITON_CASES]


def expected(name, case):
    tensors = load_file(FIXTURES / name / "expected.safetensors")
    return {key.rpartition("_")[0]: value for key, value in tensors.items() if key.endswith(f"_{case}")}


@pytest.mark.parametrize(("backend", "name", "case"), RUNS, indirect=["backend"])
def test_logits_match_the_official_code(name, case, backend):
    model, want = load_fixture(name), expected(name, case)
    ids = want["input_ids"]
    first = int(want.get("prefill_length", ids.shape[1]))
    mask = want["attention_mask"][:, :first] if "attention_mask" in want else None
    with torch.no_grad():
        output = model(ids[:, :first], prefix_lengths=torch.full(ids.shape[:1], first), official_mask=mask)
        steps = [model(ids[:, t : t + 1], cache=output.cache).logits for t in range(first, ids.shape[1])]
    torch.testing.assert_close(torch.cat([output.logits, *steps], dim=1), want["logits"], atol=1e-4, rtol=0)


def test_generate_left_pads_as_the_official_evaluation_does():
    want = expected("jrt-tiny", 11)
    output = load_fixture("jrt-tiny").generate(
        want["input_ids"][:, 5:12], max_new_tokens=9, return_dict_in_generate=True, output_logits=True
    )
    assert output.sequences.tolist() == want["input_ids"][:, 5:].tolist()
    torch.testing.assert_close(torch.stack(output.logits, dim=1), want["logits"][:, 11:-1], atol=1e-4, rtol=0)
