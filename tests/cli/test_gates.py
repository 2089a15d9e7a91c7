"""`read-twice gates`."""

import html
import re

import pytest
import torch
from helpers import byte_tokenizer
from training_helpers import saved_text_model
from transformers import AutoModelForCausalLM

from read_twice import forget_gates, memory_lengths
from read_twice.cli.main import main


def test_the_command_prints_a_table_and_draws_a_heat_map(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    folder, text, plot = saved_text_model("ssm", tmp_path / "ssm"), tmp_path / "text.txt", tmp_path / "gates.png"
    text.write_text("aaaa\n")
    command = ["--text", str(text), "--device", "cpu", "--plot", str(plot)]
    assert main(["gates", folder, *command]) == 0
    expected = memory_lengths(AutoModelForCausalLM.from_pretrained(folder), torch.tensor([[64] * 4]))
    printed = capsys.readouterr().out.splitlines()
    assert [float(cell) for cell in printed[4].split()[1:7]] == pytest.approx(expected[1].tolist(), abs=0.06)
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert main(["gates", folder, *command]) == 1
    assert "already exists" in capsys.readouterr().err
    assert main(["gates", saved_text_model("jrt", tmp_path / "jrt"), *command[:4]]) == 1
    assert "has no forget gates" in capsys.readouterr().err


def test_the_page_shades_each_token_by_what_is_left_and_keeps_text_as_text(tmp_path, capsys):
    folder, text, page = saved_text_model("ssm", tmp_path / "ssm"), tmp_path / "text.txt", tmp_path / "gates.html"
    text.write_text(written := "<b>é & {x}", "utf-8")
    command = ["gates", folder, "--text", str(text), "--device", "cpu", "--html", str(page), "--layers"]
    assert main([*command, "7"]) == 1
    assert "`layers` must name" in capsys.readouterr().err
    assert main([*command, "1"]) == 0
    shares, pieces = zip(*re.findall(r'title="(.*?)">(.*?)</span>', page.read_text("utf-8")), strict=True)
    assert "".join(pieces) == html.escape(written)
    ids = byte_tokenizer()(written, return_tensors="pt").input_ids
    gates = forget_gates(AutoModelForCausalLM.from_pretrained(folder), ids)[0, :, 1]
    assert (float(shares[0]), shares[-1]) == (pytest.approx(float(gates[1:].prod(0).mean()), rel=0.01), "1")
