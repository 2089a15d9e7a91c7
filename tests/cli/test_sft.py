"""`read-twice sft`."""

import json
import shutil
from unittest import mock

import pytest
import torch
from helpers import FIXTURES, byte_tokenizer, close, text_model
from hybrid_models import qwen_with_images, text_hybrid
from selection_helpers import byte_teacher, selecting
from tokenizers import Tokenizer, models, pre_tokenizers
from training_helpers import CHAT, PAIRS, SHORT, saved_text_model, write_jsonl
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from read_twice import GatedSSMForCausalLM, to_mamba2
from read_twice.cli.main import main
from read_twice.conversion.loading import load_model


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("jrt", ["--packing"]),
        ("jrt", ["--left-pad"]),
        ("ssm", ["--lora", "2", "--train-gates", "--decay-scale", "0.1"]),
        ("ssm", ["--decay-schedule", "0.1", "1"]),
        ("converted", ["--lora", "2"]),
    ],
)
def test_sft_reports_cut_answers_and_writes_what_ask_loads(kind, extra, tmp_path, capsys):
    data = write_jsonl(tmp_path / "sft.jsonl", [*PAIRS, {"messages": CHAT}, {"prompt": "a", "completion": "b" * 99}])
    base, out = saved_text_model(kind, tmp_path / "base"), str(tmp_path / "out")
    assert main(["sft", base, "--data", data, "--output_dir", out, "--max-length", "40", *SHORT, *extra]) == 0
    printed = capsys.readouterr()
    assert "2 record(s)" in printed.err
    assert f"{data}:9" in printed.err
    assert "on 9 examples" in printed.out
    assert main(["ask", out, "--context", data, "--question", "?", "--max-new-tokens", "1", "--device", "cpu"]) == 0


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a", "completion": "b"}\n\n{"prompt": "a"', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "completion": "b"}\n{"prompt": "a"}', "a.jsonl:2: A record needs"),
        ("a.jsonl", '{"prompt": "a", "completion": "\\ud83d"}', "a.jsonl:1: "),
        ("a.jsonl", "[1]", "a.jsonl:1: a record must be"),
        ("a.jsonl", "[" * 10**6, "a.jsonl:1: the JSON is nested"),
        ("a.jsonl", "\n", "no records"),
        ("a.json", '[\n{"prompt": "a",\n"completion": "b"},\n{"messages": []}]', "a.json:4: `messages` must"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "a.csv:4: more cells"),
        ("a.csv", "ask,reply\na,b\n", "header naming prompt"),
        ("a.jsonl.gz", "plain", "not gzip"),
        ("a.xlsx", "PK", "not a known kind"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_record_is_placed_before_training_starts(name, content, message, tmp_path, capsys):
    (tmp_path / name).write_text(content)
    base, out = saved_text_model("ssm", tmp_path / "base"), tmp_path / "out"
    assert main(["sft", base, "--data", str(tmp_path / name), "--output_dir", str(out), *SHORT]) == 1
    assert message in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize(
    ("family", "extra", "scale"),
    [
        ("falcon_h1", ["--decay-scale", "0.25", "--packing"], 0.25),
        ("qwen3_5_text", ["--decay-schedule", "0.5", "4"], 4.0),
    ],
)
def test_an_adapter_on_a_scaled_hybrid_is_written_merged(family, extra, scale, tmp_path, capsys):
    base, out = (str(tmp_path / name) for name in ("base", "out"))
    text_hybrid(family).save_pretrained(base)
    byte_tokenizer(chat=True).save_pretrained(base)
    data, flags = write_jsonl(tmp_path / "sft.jsonl", PAIRS[:2]), ["--lora", "2", "--logging_steps", "1", *SHORT]
    assert main(["sft", base, "--data", data, "--output_dir", out, *flags, *extra]) == 0
    assert "memory_length_median" in (tmp_path / "out" / "trainer_state.json").read_text()
    assert not (tmp_path / "out" / "adapter_config.json").exists()

    assert main(["convert", out, str(tmp_path / "plain"), "--to", family]) == 0
    plain, ours, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), load_model(out), torch.arange(9)[None]
    assert type(ours) is GatedSSMForCausalLM
    close(ours(ids).logits, plain(ids).logits)
    for name, before in text_hybrid(family).named_parameters():
        if name.endswith("A_log"):
            close(plain.get_parameter(name).exp(), before.exp() * scale)

    capsys.readouterr()
    assert main(["gates", out, "--text", data, "--device", "cpu"]) == 0
    second_layer = capsys.readouterr().out.splitlines()[4].split()[0]
    assert second_layer == {"falcon_h1": "1", "qwen3_5_text": "2"}[family]


@pytest.mark.parametrize("name", ["mamba2", "official"])
def test_lora_on_a_foreign_format_gives_no_warning_of_its_type(name, tmp_path):
    base = tmp_path / "base"
    if name == "mamba2":
        to_mamba2(text_model("ssm")).save_pretrained(base)
    else:
        shutil.copytree(FIXTURES / "jrt-tiny", base)
    words = Tokenizer(models.WordLevel({"?": 0, "end": 1}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(base)
    data = write_jsonl(tmp_path / "d.jsonl", PAIRS)
    with mock.patch("transformers.configuration_utils.logger") as logger:
        assert (
            main(["sft", str(base), "--data", data, "--lora", "2", *SHORT, "--output_dir", str(tmp_path / "out")]) == 0
        )
    assert not logger.warning.called


def test_a_hybrids_trained_gates_are_in_its_checkpoints(tmp_path):
    text_hybrid("bamba").save_pretrained(base := tmp_path / "base")
    byte_tokenizer(chat=True).save_pretrained(base)
    command = ["sft", str(base), "--data", write_jsonl(tmp_path / "sft.jsonl", PAIRS), "--lora", "2", "--train-gates"]
    command += [*SHORT, "--max_steps", "2", "--save_strategy", "steps", "--save_steps", "1", "--learning_rate", "0.1"]
    assert main([*command, "--output_dir", str(tmp_path / "whole")]) == 0
    first = str(tmp_path / "whole" / "checkpoint-1")
    assert main([*command, "--output_dir", str(tmp_path / "resumed"), "--resume_from_checkpoint", first]) == 0
    whole, *others = (load_model(str(tmp_path / name)) for name in ("whole", "resumed", "whole/checkpoint-2"))
    assert whole.config.decay_scales != [[1.0] * 4] * 2
    for other in others:
        close(other(torch.arange(9)[None]).logits, whole(torch.arange(9)[None]).logits)


EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_a_resumed_hybrid_goes_on_from_its_trained_weights(family, tmp_path):
    """transformers saves these under other names than it holds them by."""
    (qwen_with_images() if family == "qwen3_5" else text_hybrid(family)).save_pretrained(base := tmp_path / "base")
    byte_tokenizer(chat=True).save_pretrained(base)
    command = ["sft", str(base), "--data", write_jsonl(tmp_path / "sft.jsonl", PAIRS), *SHORT, "--max_steps", "2"]
    command += ["--save_strategy", "steps", "--save_steps", "1", "--learning_rate", "0.1", "--output_dir"]
    assert main([*command, str(tmp_path / "whole")]) == 0
    expected = load_model(str(tmp_path / "whole")).state_dict()
    first = str(tmp_path / "whole" / "checkpoint-1")
    assert main([*command, str(tmp_path / "resumed"), "--resume_from_checkpoint", first]) == 0
    assert main([*command, str(tmp_path / "whole"), "--resume"]) == 0  # which has no steps left
    for folder in ("resumed", "whole"):
        torch.testing.assert_close(load_model(str(tmp_path / folder)).state_dict(), expected)


def test_lora_adapts_experts_and_their_rows_are_never_packed(tmp_path, capsys):
    stock = text_hybrid("granitemoehybrid", **EXPERTS)
    stock.save_pretrained(base := tmp_path / "base")
    byte_tokenizer(chat=True).save_pretrained(base)
    command = ["sft", str(base), "--data", write_jsonl(tmp_path / "sft.jsonl", PAIRS), "--lora", "2", *SHORT]
    command += ["--learning_rate", "0.1", "--output_dir", str(tmp_path / "out")]
    assert main([*command, "--packing"]) == 1
    assert "--packing needs" in capsys.readouterr().err
    assert main(command) == 0
    merged = load_model(str(tmp_path / "out"))
    experts = {name: weight for name, weight in stock.named_parameters() if ".experts." in name}
    assert experts
    assert not any(torch.equal(merged.get_parameter(name), weight) for name, weight in experts.items())


def test_an_adapter_on_a_base_that_left_pads_is_trained_with_the_padding(tmp_path):
    base, out = saved_text_model("jrt", tmp_path / "base"), str(tmp_path / "out")
    command = ["sft", base, "--data", write_jsonl(tmp_path / "sft.jsonl", PAIRS), "--lora", "2", *SHORT]
    assert main([*command, "--output_dir", out, "--left-pad"]) == 1
    GenerationConfig(prefix_strategy="left_pad").save_pretrained(base)
    assert main([*command, "--output_dir", out]) == 0
    assert load_model(out).generation_config.prefix_strategy == "left_pad"


def test_a_stock_transformer_learns_what_its_converted_copy_does(tmp_path):
    losses = []
    for name, model in (("stock", byte_teacher()), ("converted", selecting())):
        model.save_pretrained(base := tmp_path / name)
        byte_tokenizer(chat=True).save_pretrained(base)
        data = write_jsonl(tmp_path / "sft.jsonl", PAIRS)
        assert main(["sft", str(base), "--data", data, "--output_dir", str(base / "out"), *SHORT]) == 0
        losses.append(json.loads((base / "out" / "train_results.json").read_text())["train_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
