"""`read-twice gates`."""

import pytest
import torch
from training_helpers import saved_text_model
from transformers import AutoModelForCausalLM

from read_twice import memory_lengths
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
