"""The published hybrids in `GatedSSMForCausalLM`, with transformers' own classes as the oracle."""

import functools
import json

import pytest
import torch
from helpers import byte_tokenizer, close, shared_file, text_model, tiny, tiny_teacher, tokens
from hybrid_models import LOADED_FAMILIES, qwen_with_images, text_hybrid, tiny_hybrid
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from read_twice import GatedSSMConfig, GatedSSMForCausalLM, convert, memory_lengths, scale_decay, use_fast_kernels
from read_twice.conversion.families import FAMILIES
from read_twice.conversion.loading import load_model, load_tokenizer
from read_twice.conversion.quantize import quantize
from read_twice.runtime.native_steps import NativeSteps

IDS = tokens(2, 37)
VARIANTS = {family: (family, {}) for family in LOADED_FAMILIES} | {
    "falcon, gate first": ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "head_dim": 10}),
    "falcon, biases": (
        "falcon_h1",
        {"mamba_rms_norm": True, "mamba_proj_bias": True, "projectors_bias": True, "attention_bias": True},
    ),
    "granite, rotary": ("granitemoehybrid", {"position_embedding_type": "rope", "tie_word_embeddings": True}),
    "nemotron, limited": ("nemotron_h", {"time_step_limit": (0.4, 0.9), "mlp_bias": True, "mamba_head_dim": 5}),
}
every_family = pytest.mark.parametrize("family", LOADED_FAMILIES)
GREEDY = {"max_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True}


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=ids).logits


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Gives the folder of a family's `text_hybrid`."""

    @functools.cache
    def folder_of(family):
        folder = tmp_path_factory.mktemp(family)
        (qwen_with_images() if family == "qwen3_5" else text_hybrid(family)).save_pretrained(folder)
        byte_tokenizer(chat=True).save_pretrained(folder)
        return folder

    return folder_of


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_gradients_are_transformers(variant, tmp_path):
    family, fields = VARIANTS[variant]
    stock = tiny_hybrid(family, **fields)
    stock.save_pretrained(tmp_path)
    ours = GatedSSMForCausalLM.from_pretrained(tmp_path)
    close(logits(ours), logits(stock))  # by the native layers

    found, expected = (model(input_ids=IDS, labels=IDS) for model in (ours, stock))
    close(found.logits, expected.logits)
    (found.loss + expected.loss).backward()
    theirs = {name.removeprefix("model."): weight.grad for name, weight in stock.named_parameters()}
    for name, weight in ours.named_parameters():
        close(weight.grad, theirs.pop(FAMILIES[family].name_of(name)))
    assert not theirs


@every_family
def test_generate_takes_native_steps_to_transformers_tokens(family, monkeypatch):
    stock, steps, read = tiny_hybrid(family), [], NativeSteps.read
    ours = use_fast_kernels(stock)
    monkeypatch.setattr(NativeSteps, "read", lambda *args: steps.append(read(*args)) or steps[-1])
    expected = stock.generate(IDS, output_logits=True, **GREEDY)
    assert torch.equal(ours.generate(IDS, **GREEDY).sequences, expected.sequences)
    close(torch.stack(steps), torch.stack(expected.logits[1:]))
    twice = ours.generate(IDS, prompt_repeats=2, **GREEDY).sequences[:, -5:]
    assert torch.equal(twice, stock.generate(IDS.repeat(1, 2), **GREEDY).sequences[:, -5:])


@every_family
@torch.no_grad()
def test_padding_packing_cropping_and_saved_states_change_nothing(family, tmp_path):
    model = use_fast_kernels(tiny_hybrid(family))
    whole = logits(model)
    mask = torch.arange(37).expand(2, -1) % torch.tensor([[5], [7]]) != 1
    padded = model(IDS, mask).logits
    for row in range(2):
        close(padded[row, mask[row]], logits(model, IDS[row, mask[row]][None])[0])
    close(model(IDS.view(1, -1), position_ids=torch.arange(37).repeat(2)[None]).logits.view_as(whole), whole)

    cache = model(IDS[:, :9]).cache
    cache.activate_past_recording()
    model(IDS[:, 9:20], cache=cache)
    cache.crop(-4)
    cache.save(tmp_path / "state")
    model.save_pretrained(tmp_path / "model")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    close(again(IDS[:, 16:], cache=model.cache_class.load(tmp_path / "state")).logits, whole[:, 16:])


@every_family
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_steps_are_native_and_near_the_unpacked_weights(family, kind):
    model = use_fast_kernels(tiny_hybrid(family))
    small = quantize(model, kind, list(tokens(2, 64)) if kind == "int4" else ())
    found = logits(small)
    with torch.no_grad():
        cache = small(IDS[:, :-1]).cache
        close(small._native_steps(cache, 1).read(IDS[:, -1:]), found[:, -1], 0.05)
    expected = logits(small.dequantize())
    assert 0 < (found - expected).norm() < 0.1 * expected.norm()
    for name, weight in model.named_parameters():
        assert (small.get_parameter(name) - weight).norm() <= (0.01 if kind == "int8" else 0.25) * weight.norm()


@every_family
def test_the_gate_tools_agree_with_those_on_transformers_class(family):
    stock = tiny_hybrid(family)
    ours = use_fast_kernels(stock)
    last = ours.config.gated_layers[-1]
    for model in (stock, ours):
        scale_decay(model, 0.2, layers=last, heads=[0, 2])
    assert ours.config.decay_scales == stock.config.decay_scales
    close(logits(ours), logits(stock))
    close(memory_lengths(ours, IDS), memory_lengths(stock, IDS))


@every_family
def test_one_adapter_fits_both_classes(family, published, tmp_path):
    folder = published(family)
    loaders = [functools.partial(kind.from_pretrained, folder) for kind in (AutoModelForCausalLM, GatedSSMForCausalLM)]
    targets = r".*layers\.\d+\.(mamba|mixer|linear_attn|self_attn|mlp|shared_mlp|feed_forward)\.(?!out_)\w+_(pr|lin)\w+"
    for trained_on, loaded_on in (loaders, loaders[::-1]):
        tuned = get_peft_model(trained_on(), LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
        tuned.save_pretrained(tmp_path)
        assert not torch.allclose(logits(tuned), logits(trained_on()), atol=0.01)
        close(logits(PeftModel.from_pretrained(loaded_on(), tmp_path)), logits(tuned))
    close(logits(load_model(str(tmp_path))), logits(tuned))


@every_family
def test_lora_without_targets_adapts_every_projection(family):
    model = get_peft_model(use_fast_kernels(tiny_hybrid(family)), LoraConfig())
    plain = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    assert [name for name in plain if "base_layer" not in name and "lora_" not in name] == ["base_model.model.lm_head"]


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "in_proj_qkv"], r".*language_model.*\.up_proj"])
def test_an_adapter_of_qwen_with_its_image_encoder_fits_the_text_model(targets, published, tmp_path):
    whole = AutoModelForImageTextToText.from_pretrained(published("qwen3_5"))
    tuned = get_peft_model(whole, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    tuned.save_pretrained(tmp_path)
    close(logits(load_model(str(tmp_path))), logits(tuned))
    if isinstance(targets, list):
        ours = GatedSSMForCausalLM.from_pretrained(published("qwen3_5"))
        close(logits(PeftModel.from_pretrained(ours, tmp_path)), logits(tuned))


def test_an_adapter_carries_a_scale_only_where_no_other_class_could_lose_it(published, tmp_path):
    def scaled_with_lora(base):
        model = get_peft_model(GatedSSMForCausalLM.from_pretrained(base), LoraConfig(init_lora_weights=False))
        model.scale_decay(0.1)
        return model

    refused = scaled_with_lora(published("bamba"))
    for use in (refused.train, functools.partial(refused.save_pretrained, tmp_path / "adapter")):
        with pytest.raises(ValueError, match="convert --decay-scale"):
            use()
    convert(published("bamba"), tmp_path / "base")
    kept = scaled_with_lora(tmp_path / "base")
    kept.save_pretrained(tmp_path / "adapter")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    close(logits(PeftModel.from_pretrained(base, tmp_path / "adapter")), logits(kept))


@pytest.mark.parametrize("is_tied", [True, False])
def test_qwens_published_layout_gives_its_text_model(is_tied, tmp_path):
    whole = qwen_with_images(tie_word_embeddings=is_tied).bfloat16()
    whole.save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    save_file(load_file(weights) | {"mtp.fc.weight": torch.ones(2, 2)}, weights)
    ours = GatedSSMForCausalLM.from_pretrained(tmp_path)
    assert ours.dtype == torch.bfloat16
    assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == is_tied
    close(logits(ours.float()), logits(whole.float()))


@pytest.mark.parametrize("family", [*LOADED_FAMILIES[:-1], "qwen3_5"])
def test_a_scaled_model_goes_back_to_its_own_format(family, published, tmp_path):
    convert(published(family), tmp_path / "ours", decay_scale=0.3)
    if family == "bamba":
        with pytest.raises(ValueError, match="pairing of rotary components"):
            convert(tmp_path / "ours", tmp_path / "back", to=family)
    convert(tmp_path / "ours", tmp_path / "back", to=family, transformers_only=family == "bamba")
    ours = AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    back, report = AutoModelForCausalLM.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert type(back).__module__.startswith("transformers.")
    assert not any(report.values())
    close(logits(back), logits(ours))
    assert not torch.allclose(logits(back), logits(load_model(str(published(family)))), atol=1e-3)
    assert GatedSSMForCausalLM.from_pretrained(tmp_path / "back").config.decay_scales == ours.config.decay_scales

    fields = json.loads((tmp_path / "back" / "config.json").read_text())  # as llama.cpp's converter wants it
    assert family != "nemotron_h" or not [name for name in fields if "expert" in name]
    assert family != "granitemoehybrid" or fields["layer_types"] == ["mamba", "attention", "mamba"]
    assert family != "nemotron_h" or (fields["hybrid_override_pattern"], fields.get("num_experts_per_tok")) == (
        "M*M-",
        None,
    )


@pytest.mark.parametrize(
    ("fields", "generation", "to", "message"),
    [
        ({}, {}, "falcon_h1", "its format is bamba"),
        ({}, {}, "mamba2", "its format is bamba"),
        ({"time_step_limit": [0.0, 0.5]}, {}, "bamba", "ignore this model's `time_step_limit`"),
        ({"residual_multiplier": 0.5}, {}, "bamba", "`residual_multiplier` is no longer"),
        ({}, {"prompt_repeats": 2}, "bamba", "Remove `prompt_repeats`"),
    ],
)
def test_an_export_that_would_compute_otherwise_is_refused(fields, generation, to, message, published, tmp_path):
    model = GatedSSMForCausalLM.from_pretrained(published("bamba"), **fields)
    vars(model.generation_config).update(generation)
    model.save_pretrained(tmp_path / "ours")
    with pytest.raises(ValueError, match=message):
        convert(
            tmp_path / "ours",
            tmp_path / "back",
            to=to,
            transformers_only="time_step_limit" not in fields,
            tokenizer=str(published("bamba")),
        )
    assert not (tmp_path / "back").exists()


def test_convert_quantises_narrow_weights_as_it_would_their_float32_copy(tmp_path):
    """Its embedding is large enough for whole pages of it to be released."""
    text_hybrid("qwen3_5_text", vocab_size=2**14, tie_word_embeddings=True).bfloat16().save_pretrained(
        tmp_path / "qwen"
    )
    byte_tokenizer().save_pretrained(tmp_path / "qwen")
    convert(tmp_path / "qwen", tmp_path / "int8", quantize="int8", slots=64, window_dtype="bfloat16")
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "int8")
    floats = GatedSSMForCausalLM.from_pretrained(tmp_path / "qwen", dtype="float32", window_dtype="bfloat16")
    assert (found.dtype, found.config.slots) == (torch.float32, 64)
    assert found.model.layers[0].linear_attn.in_proj_a.weight.dtype == torch.float32
    assert torch.equal(logits(found), logits(quantize(floats, "int8")))


@pytest.mark.parametrize("family", ["mamba2", "granitemoehybrid"])
def test_use_fast_kernels_shares_the_weights(family):
    stock = tiny_hybrid(family, tie_word_embeddings=True)
    stock.get_input_embeddings().requires_grad_(False)
    ours = use_fast_kernels(stock)
    assert type(ours) is GatedSSMForCausalLM
    assert use_fast_kernels(ours) is ours
    assert ours.lm_head.weight.data_ptr() == stock.get_input_embeddings().weight.data_ptr()
    assert [name for name, weight in ours.named_parameters() if not weight.requires_grad] == [
        "model.embed_tokens.weight"
    ]
    close(logits(ours), logits(stock))


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("granitemoehybrid", {"num_local_experts": 2, "num_experts_per_tok": 1}, "because it has experts"),
        ("granitemoehybrid", {"layer_types": ["full_attention"] * 3}, "no recurrent layer"),
        ("bamba", {"hidden_act": "gelu"}, "`hidden_act` is 'gelu'"),
        ("bamba", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "`rope_type`"),
        ("qwen3_next", {}, "the architecture qwen3_next"),
    ],
)
def test_what_our_layers_do_not_compute_stays_transformers_own(family, fields, reason, tmp_path):
    stock = tiny_hybrid(family, **fields)
    stock.save_pretrained(tmp_path)
    for load in (lambda: use_fast_kernels(stock), lambda: GatedSSMForCausalLM.from_pretrained(tmp_path)):
        with pytest.raises(ValueError, match=reason):
            load()
    assert type(load_model(str(tmp_path))) is type(stock)


def test_use_fast_kernels_refuses_an_adapter_and_a_transformer():
    with pytest.raises(ValueError, match="before adding an adapter"):
        use_fast_kernels(get_peft_model(tiny_hybrid("bamba"), LoraConfig(target_modules=["in_proj"])))
    with pytest.raises(ValueError, match="the architecture llama"):
        use_fast_kernels(tiny_teacher("llama"))


def test_repeats_that_transformers_class_would_ignore_are_refused(tmp_path):
    stock = tiny_hybrid("zamba2")
    stock.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"prompt_repeats": 2}')
    with pytest.raises(ValueError, match="Remove `prompt_repeats`"):
        load_model(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Qwen3.5-0.8B", 752_393_024),
        ("Qwen3.5-9B", 8_953_803_264),
        ("granite-4.0-h-350m", 340_332_224),
        ("Falcon-H1-0.5B", 521_411_104),
        ("Nemotron-3-Nano-4B", 3_973_556_832),
    ],
)
def test_a_published_config_gives_the_published_size(name, parameters):
    config = GatedSSMConfig.from_pretrained(shared_file(f"hybrids/{name}.json"))
    with torch.device("meta"):
        assert GatedSSMForCausalLM(config).num_parameters() == parameters


@pytest.mark.parametrize("grad", [True, False], ids=["modules", "native"])
def test_a_state_beyond_the_range_of_float16_does_not_overflow(grad):
    model = tiny("ssm", state_size=16).requires_grad_(False)
    for block in model.model.layers:
        block.mixer.conv1d.bias.fill_(6.0)
        block.mixer.gate_bias.dt_bias.fill_(3.0)
    model.scale_decay(1e-5)
    ids = tokens(1, 200)
    with torch.set_grad_enabled(grad):
        close(model(ids).logits, model.half()(ids).logits.float(), 5e-2)


def test_a_tokenizer_may_have_a_special_token_that_no_prompt_holds(tmp_path):
    """As Gemma 3's has, whose config also keeps its sizes under `text_config`."""
    tokenizer = byte_tokenizer(chat=True)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    config = AutoConfig.for_model("gemma3", text_config={"vocab_size": 259})
    assert len(load_tokenizer(str(tmp_path), config)) == 260
    with pytest.raises(ValueError, match="has only 258"):
        load_tokenizer(str(tmp_path), text_model("ssm", vocab_size=258, unpadded_vocab_size=None).config)
