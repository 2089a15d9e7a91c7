"""Our own decode loop, against transformers'."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers
from helpers import byte_tokenizer, close, text_model, tiny, tokens

from read_twice import SchemaLogitsProcessor
from read_twice.conversion.quantize import quantize
from read_twice.kernels import extension
from read_twice.runtime.choosing import Chooser
from read_twice.runtime.generate import RecurrentGenerationMixin
from read_twice.runtime.native_steps import NativeSteps

pytestmark = pytest.mark.skipif(not extension.builds(), reason="the native extension is not built")
WINDOW_ONLY = {"use_linear_branch": False, "layer_overrides": None, "use_encoder": False}
SCHEMA = {"type": "object", "properties": {"colour": {"enum": ["red", "green"]}, "is_ripe": {"type": "boolean"}}}
SCHEMA["required"] = list(SCHEMA["properties"])


@contextmanager
def native_reads():
    with mock.patch.object(NativeSteps, "read", autospec=True, side_effect=NativeSteps.read) as read:
        yield read


def both_loops(model, ids, processors=list, tolerance=1e-4, **options):
    """Checks that they agree, and returns the output and the length of each native read."""

    def run():
        torch.manual_seed(3)
        streamer = mock.Mock()
        output = model.generate(
            ids, return_dict_in_generate=True, logits_processor=processors(), streamer=streamer, **options
        )
        return (
            output,
            [(name, *(arg.tolist() for arg in args)) for name, args, _ in streamer.method_calls],
            torch.rand(1),
        )

    with native_reads() as read:
        found, *found_effects = run()
    with mock.patch.object(RecurrentGenerationMixin, "_may_take_own_loop", return_value=False):
        expected, *expected_effects = run()
    assert torch.equal(found.sequences, expected.sequences)
    assert found_effects == expected_effects
    ours, theirs = (each.cache.snapshot.named_tensors() for each in (found, expected))
    for name, tensor in theirs.items():
        close(ours[name].double(), tensor.double(), tolerance if tensor.is_floating_point() else 0)
    assert read.called
    return found, [call.args[1].shape[1] for call in read.call_args_list]


def test_it_writes_and_keeps_what_transformers_does_past_its_buffers(model, build):
    mask = torch.arange(3) >= torch.tensor([[0], [2]])
    both_loops(model, tokens(2, 3), attention_mask=mask, max_new_tokens=70)


@pytest.mark.parametrize("samples", [False, True])
def test_rows_that_stop_early_keep_their_state_at_the_stop(model, samples):
    options = {"eos_token_id": list(range(2, 10)), "pad_token_id": 0, "do_sample": samples, "repetition_penalty": 1.5}
    output, _ = both_loops(model, tokens(6, 5), max_new_tokens=25, **options)
    assert len(set((output.sequences == 0).sum(1).tolist())) > 2
    torch.manual_seed(3)
    assert torch.equal(model.generate(tokens(6, 5), max_new_tokens=25, **options), output.sequences)


@pytest.mark.parametrize("kind", ["jrt", "ssm"])
@pytest.mark.parametrize("weights", ["int8", "int4", "bfloat16"])
def test_narrow_weights(kind, weights):
    model = tiny(kind, residual_in_fp32=False)
    both_loops(model.bfloat16() if weights == "bfloat16" else quantize(model, weights), tokens(2, 5), max_new_tokens=8)


@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize(("kind", "options"), [("ssm", {}), ("jrt", {}), ("hybrid", WINDOW_ONLY)], ids=str)
def test_the_tokens_that_a_grammar_forces_are_read_in_one_pass(kind, options, samples):
    def grammar():
        return [SchemaLogitsProcessor(byte_tokenizer(), SCHEMA)]

    model = text_model(kind, **options)
    output, reads = both_loops(model, tokens(1, 5), grammar, max_new_tokens=60, do_sample=samples, pad_token_id=258)
    assert len(reads) <= 5 < 30 < sum(reads) == output.sequences.shape[1] - 6
    both_loops(model, tokens(3, 5), grammar, max_new_tokens=60, do_sample=samples, pad_token_id=258)


def test_a_users_processor_sees_every_step_of_a_grammar():
    own = mock.Mock(side_effect=lambda ids, scores: scores)
    processors = [lambda ids, scores: own(ids, scores), SchemaLogitsProcessor(byte_tokenizer(), SCHEMA)]
    written = text_model("ssm").generate(tokens(1, 5), max_new_tokens=60, logits_processor=processors)
    assert own.call_count == written.shape[1] - 5


def test_an_interrupt_leaves_the_cache_as_it_was(model):
    def interrupt(ids, scores):
        if ids.shape[1] == 9:
            raise KeyboardInterrupt
        return scores

    cache = model.generate(tokens(1, 4), max_new_tokens=3, return_dict_in_generate=True).cache
    before = {name: tensor.clone() for name, tensor in cache.snapshot.named_tensors().items()}
    with pytest.raises(KeyboardInterrupt):
        model.generate(tokens(1, 1, seed=5), cache=cache, max_new_tokens=20, logits_processor=[interrupt])
    assert all(torch.equal(tensor, before[name]) for name, tensor in cache.snapshot.named_tensors().items())


@pytest.mark.parametrize("name", ["", "model", "model.embed_tokens", "model.norm", "lm_head"])
def test_a_hook_around_the_layers_runs_at_every_step(name):
    model, hook = tiny("ssm"), mock.Mock(return_value=None)
    model.get_submodule(name).register_forward_hook(hook)
    model.generate(tokens(1, 4), max_new_tokens=5)
    assert hook.call_count == 5


WARPERS = [
    [],
    [("Temperature", 0.6)],
    [("TopK", 7)],
    [("TopP", 0.8)],
    [("TopP", 0.0)],
    [("MinP", 0.1)],
    [("Temperature", 1.7), ("TopK", 300), ("TopP", 0.9), ("MinP", 0.02)],
    [("TopP", 0.9), ("Temperature", 0.5), ("Typical", 0.8), ("TopK", 5)],
]


@pytest.mark.parametrize("settings", WARPERS, ids=str)
def test_the_native_sampler_draws_what_torch_does(settings, build):
    warpers = transformers.LogitsProcessorList(getattr(transformers, f"{k}LogitsWarper")(v) for k, v in settings)
    logits, ids = 2 * torch.randn(200, 1003), tokens(200, 1)
    logits[:, ::3] = -torch.inf
    expected = torch.multinomial(warpers(ids, logits).softmax(-1), 1, generator=torch.Generator().manual_seed(1))
    assert torch.equal(Chooser(warpers, True, torch.Generator().manual_seed(1)).choose(ids, logits), expected[:, 0])


def test_the_first_of_equal_scores_is_chosen_and_a_nan_is_not_hidden():
    logits = torch.tensor([[0.0, 2, 2, 1], [0, 1, torch.nan, 3]])
    assert Chooser([], False).choose(tokens(2, 1), logits).tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="nan"):
        Chooser([], True).choose(tokens(2, 1), logits)


def test_a_16_bit_window_is_half_the_size_and_the_same_on_every_route(build, monkeypatch, tmp_path):
    wide, narrow = (
        tiny("hybrid", **WINDOW_ONLY, sliding_window=70, head_dim=18, window_dtype=kind) for kind in (None, "bfloat16")
    )
    output, _ = both_loops(narrow, tokens(2, 66), max_new_tokens=9)
    ids, cache = output.sequences, output.cache
    assert cache.nbytes < 0.6 * wide(ids).cache.nbytes
    cache.save(tmp_path / "state")
    with torch.no_grad():
        stepped = narrow(ids[:, -1:], cache=type(cache).load(tmp_path / "state")).logits[:, -1]
        whole = narrow(ids).logits[:, -1]
        with pytest.raises(ValueError, match="another model"):
            wide(ids[:, -1:], cache=cache)
    monkeypatch.setenv("READ_TWICE_BACKEND", "reference")
    expected, unrounded = narrow(ids).logits[:, -1], wide(ids).logits[:, -1]
    for found in (stepped, whole):
        assert (found - expected).norm() < 0.3 * (unrounded - expected).norm()


@pytest.mark.parametrize("length", [4, 5, 6, 7])
def test_banned_tokens_are_those_that_transformers_bans(length):
    processors = transformers.LogitsProcessorList(
        [
            transformers.MinLengthLogitsProcessor(5, [0, 99]),
            transformers.MinNewTokensLengthLogitsProcessor(3, 4, [1]),
            transformers.SuppressTokensLogitsProcessor([2, -1]),
        ]
    )
    logits, ids = torch.randn(100, 5), tokens(100, length)
    before = logits.clone()
    assert torch.equal(Chooser(processors, False).choose(ids, logits), processors(ids, before).argmax(1))
    assert torch.equal(logits, before)
