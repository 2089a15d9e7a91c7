"""`use_fast_kernels`, with transformers' own classes as the oracle."""

import copy
import functools
import pickle
from unittest.mock import Mock

import pytest
import torch
from helpers import close, tiny, tiny_teacher, tokens
from hybrid_models import FAMILIES, tiny_hybrid
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from read_twice import memory_lengths, use_fast_kernels
from read_twice.kernels import extension
from read_twice.modeling_gated_ssm.hybrids import layers as layers_module
from read_twice.modeling_gated_ssm.hybrids import switch
from read_twice.modeling_gated_ssm.hybrids.backbone import Fast

IDS = tokens(2, 13)
FALCONS = {  # the published ones have no gated norm
    "falcon, gate first": {
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "mamba_d_state": 19,
        "head_dim": 70,
    },
    "falcon, norm first": {"mamba_rms_norm": True, "mamba_proj_bias": True, "time_step_limit": (0.4, 0.9)},
}
every_family = pytest.mark.parametrize("family", FAMILIES)
every_mixer = pytest.mark.parametrize("family", [*FAMILIES, *FALCONS])


@functools.cache
def stock(family):
    return tiny_hybrid("falcon_h1", **FALCONS[family]) if family in FALCONS else tiny_hybrid(family)


@functools.cache
def fast(family):
    return use_fast_kernels(copy.deepcopy(stock(family)))


@torch.no_grad()
def logits(model, ids=IDS, **arguments):
    return model(input_ids=ids, **arguments).logits


@functools.cache
def expected(family):
    return logits(stock(family))


@torch.no_grad()
def in_pieces(model, sizes, ids=IDS, mask=None):
    cache, pieces, read = None, [], 0
    for piece in ids.split(sizes, dim=1):
        read += piece.shape[1]
        output = model(piece, cache=cache, use_cache=True, attention_mask=None if mask is None else mask[:, :read])
        cache = output.cache
        pieces.append(output.logits)
    return torch.cat(pieces, dim=1)


def gradients(model, outputs):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad(outputs.sin().sum(), trained, materialize_grads=True)


def same_gradients(found, right):
    for ours, theirs in zip(found, right, strict=True):
        close(ours, theirs, 1e-3)


@every_mixer
def test_logits_and_gradients_agree_with_stock(family):
    ours, theirs = (model(IDS).logits for model in (fast(family), stock(family)))
    close(ours, theirs)
    same_gradients(gradients(fast(family), ours), gradients(stock(family), theirs))


@every_mixer
def test_reading_in_pieces_and_steps_equals_reading_whole(family):
    """Stock Bamba fails this, by starting its positions again."""
    close(in_pieces(fast(family), [2, 1, 1, 6, 1, 2]), expected(family))


@pytest.mark.parametrize("family", ["granitemoehybrid", "falcon, gate first"])
def test_each_build_steps_whole_modules(family, build, monkeypatch):
    model, module, names = fast(family), extension.load(), ("mixer_step", "attention_step", "gated_mlp")
    for name in names:
        monkeypatch.setattr(module, name, Mock(wraps=getattr(module, name)))
    ids = tokens(2, 37)  # more than one block of keys
    close(in_pieces(model, [32, 3, 1, 1], ids), logits(stock(family), ids))
    attention_layers, layers = (1, 3) if family == "granitemoehybrid" else (2, 2)
    assert [getattr(module, name).call_count for name in names] == [2 * 2, 2 * attention_layers, 4 * layers]


def test_an_mlp_reads_a_prompt_in_blocks(monkeypatch):
    monkeypatch.setattr(layers_module, "_keeps_pace", lambda dtype: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    x, (ours, theirs) = torch.randn(3, 131, 16), (each("falcon_h1").model.layers[0] for each in (fast, stock))
    with torch.no_grad():
        close(ours.feed_forward(x), theirs.feed_forward(x))


@every_family
def test_stock_continues_our_cache(family):
    with torch.no_grad():
        cache = fast(family)(IDS[:, :8], use_cache=True).cache
        fast(family)(IDS[:, 8:9], cache=cache)
    rest = logits(stock(family), IDS[:, 9:], cache=cache, position_ids=torch.arange(9, 13)[None])
    close(rest, expected(family)[:, 9:])


@every_family
def test_padding_anywhere_changes_nothing(family):
    """Stock lets padding between tokens into the convolution, and decays the state over it."""
    pads = torch.zeros(2, 19, dtype=torch.bool)
    pads[0, [0, 1, 5, 6, 7, 9]], pads[1, [2, 6, 8, 10, 17, 18]] = True, True
    ids = torch.ones(2, 19, dtype=torch.long).masked_scatter(~pads, IDS)
    for sizes in ([19], [6, 1, 2, 9, 1]):
        close(in_pieces(fast(family), sizes, ids, (~pads).long())[~pads], expected(family).flatten(0, 1))


def boundary_arguments():
    numbers = torch.tensor([[0] * 5 + [1] * 2 + [2] * 6])
    positions, ends = torch.tensor([[*range(5), *range(2), *range(6)]]), torch.tensor([0, 5, 7, 13])
    blocks = (numbers[0, :, None] == numbers[0]).tril()[None, None]
    yield {"position_ids": positions}
    yield {"position_ids": positions + 2, "attention_mask": torch.ones_like(numbers)}
    yield {"seq_idx": numbers.int()}
    yield {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 6, "max_length_k": 6}
    yield {"attention_mask": numbers + 1}
    yield {"attention_mask": blocks}
    yield {"attention_mask": torch.ones_like(blocks).tril(), "position_ids": positions}
    yield {"attention_mask": torch.where(blocks, 0, torch.finfo(torch.float32).min)}


@every_family
def test_packed_documents_stay_apart(family):
    model, row = fast(family), IDS[:1]
    alone = torch.cat([stock(family)(document).logits for document in row.split([5, 2, 6], dim=1)], dim=1)
    for arguments in boundary_arguments():
        close(logits(model, row, **arguments), alone)

    positions, mask = F.pad(next(boundary_arguments())["position_ids"], (2, 1)), F.pad(torch.ones_like(row), (2, 1))
    padded = model(F.pad(row, (2, 1)), position_ids=positions, attention_mask=mask).logits[:, 2:-1]
    close(padded, alone)
    same_gradients(gradients(model, padded), gradients(stock(family), alone))


def test_packing_that_cannot_be_honoured_is_refused():
    positions, mask = next(boundary_arguments())["position_ids"], torch.tensor([[1, 1, 0] + [1] * 10])
    with pytest.raises(ValueError, match="use_cache=False"):
        fast("bamba")(IDS[:1], position_ids=positions, use_cache=True)
    with pytest.raises(ValueError, match="padding inside a document"):
        fast("bamba")(IDS[:1], position_ids=positions, attention_mask=mask)


@every_family
def test_beams_and_prompt_lookup_give_stocks_tokens(family):
    options = {"max_new_tokens": 5, "do_sample": False}
    beams = (model.generate(IDS[:1, :4], num_beams=2, **options) for model in (fast(family), stock(family)))
    assert torch.equal(*beams)

    prompt = torch.arange(1, stock(family).config.vocab_size)[None]  # so every new token has a guess to take back
    options |= {"return_dict_in_generate": True, "output_logits": True}
    found = fast(family).generate(prompt, prompt_lookup_num_tokens=3, **options)
    close(torch.stack(found.logits, dim=1), logits(stock(family), found.sequences)[:, -6:-1])


def test_a_padded_batch_generates_as_on_stock_with_a_static_cache():
    options = {"max_new_tokens": 3, "cache_implementation": "static", "disable_compile": True, "output_logits": True}
    options |= {"attention_mask": torch.tensor([[1] * 13, [0] * 4 + [1] * 9]), "return_dict_in_generate": True}
    close(*(torch.stack(each("bamba").generate(IDS, **options).logits) for each in (fast, stock)))


@pytest.mark.parametrize("family", ["granitemoehybrid", "zamba2", "qwen3_5_text"])
def test_copies_stay_fast_and_saved_files_stay_stock(family, tmp_path):
    for twin in (copy.deepcopy(fast(family)), pickle.loads(pickle.dumps(fast(family)))):
        assert [type(part) for part in twin.modules()] == [type(part) for part in fast(family).modules()]
        close(logits(twin), expected(family))
    fast(family).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert switch.keeps_documents_apart(fast(family))
    assert not switch.keeps_documents_apart(loaded)
    assert torch.equal(logits(loaded), expected(family))


@pytest.mark.parametrize("family", ["granitemoehybrid", "falcon_h1", "qwen3_5_text"])
def test_lora_trains_and_decodes_as_on_stock(family):
    config = LoraConfig(r=2, target_modules=r".*\.(in_proj\w*|q_proj|up_proj|output_linear)", init_lora_weights=False)
    theirs = get_peft_model(copy.deepcopy(stock(family)), config)
    switched_after, switched_before = use_fast_kernels(copy.deepcopy(theirs)), copy.deepcopy(fast(family))
    switched_before = get_peft_model(switched_before, config)
    switched_before.load_state_dict(theirs.state_dict())
    right = theirs(IDS).logits
    for model in (switched_after, switched_before):
        close(in_pieces(model, [11, 1, 1]), right)
    switched_before.train().gradient_checkpointing_enable({"use_reentrant": False})
    same_gradients(gradients(switched_before, switched_before(IDS, use_cache=False).logits), gradients(theirs, right))


@pytest.mark.parametrize("name", ["0.mamba.in_proj", "0.mamba.norm", "1.self_attn.k_proj", "0.shared_mlp.activation"])
def test_a_step_skips_no_hook(name):
    ours, theirs = copy.deepcopy(fast("granitemoehybrid")), copy.deepcopy(stock("granitemoehybrid"))
    for model in (ours, theirs):
        model.model.layers.get_submodule(name).register_forward_hook(lambda module, inputs, output: output * 2)
    close(in_pieces(ours, [11, 1, 1]), logits(theirs))


@pytest.mark.parametrize("family", ["falcon_h1", "mamba2", "qwen3_next"])
def test_bfloat16_stays_near_float32(family):
    narrow = copy.deepcopy(fast(family)).bfloat16()
    close(in_pieces(narrow, [9, 1, 1, 2]).float(), logits(copy.deepcopy(narrow).float()), 0.1)


def test_offloaded_layers_are_switched_too(tmp_path):
    stock("bamba").save_pretrained(tmp_path)
    places = {"model": "disk", "lm_head": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "off")
    close(in_pieces(use_fast_kernels(model), [6, 1, 6]), expected("bamba"))


def test_gates_are_measured_through_our_kernels():
    close(memory_lengths(fast("falcon_h1"), IDS), memory_lengths(stock("falcon_h1"), IDS))


def test_an_unknown_model_is_refused_and_ours_are_left_alone():
    with pytest.raises(ValueError, match=r"Granite 4.0-H, Falcon-H1.*not LlamaForCausalLM"):
        use_fast_kernels(tiny_teacher("llama"))
    with pytest.raises(ValueError, match="not in relu"):
        use_fast_kernels(tiny_hybrid("bamba", hidden_act="relu"))
    assert not any(isinstance(part, Fast) for part in use_fast_kernels(tiny("ssm")).modules())


@pytest.mark.parametrize("name", ["GraniteMoeHybridMambaLayer", "GraniteMoeHybridMLP", "GraniteMoeHybridAttention"])
def test_a_layer_that_transformers_now_computes_otherwise_is_refused(name, monkeypatch):
    model = tiny_hybrid("granitemoehybrid").train()
    stock = next(type(module) for module in model.modules() if type(module).__name__ == name)
    forward, classes = stock.forward, [type(module) for module in model.modules()]

    def with_a_new_multiplier(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        return (0.9 * output[0], None) if isinstance(output, tuple) else 0.9 * output

    monkeypatch.setattr(stock, "forward", with_a_new_multiplier)
    with pytest.raises(ValueError, match=f"do not compute what `{name}` does"):
        use_fast_kernels(model)
    assert [type(module) for module in model.modules()] == classes
    assert all(module.training for module in model.modules())
