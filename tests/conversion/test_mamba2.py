"""transformers' Mamba-2, in and out."""

import pytest
from conversion_helpers import IDS, logits
from helpers import byte_tokenizer, close, text_model, tiny
from transformers import AutoModelForCausalLM, AutoTokenizer, Mamba2Config, Mamba2ForCausalLM

from read_twice import GatedSSMForCausalLM, to_mamba2
from read_twice.cli.main import main


@pytest.mark.parametrize("options", [{}, {"tie_word_embeddings": True, "use_bias": True, "use_conv_bias": False}])
def test_transformers_mamba2_in_and_out(options, tmp_path, capsys):
    sizes = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "state_size": 6, "num_hidden_layers": 2, "n_groups": 1}
    peer = Mamba2ForCausalLM(Mamba2Config(vocab_size=264, time_step_limit=(0.0, 0.05), **sizes, **options)).eval()
    peer.save_pretrained(tmp_path / "peer", max_shard_size="20KB")
    byte_tokenizer().save_pretrained(tmp_path / "peer")
    ours = GatedSSMForCausalLM.from_pretrained(tmp_path / "peer")
    close(logits(ours), peer(IDS).logits)
    assert ours.config.unpadded_vocab_size == 259

    ours.scale_decay(0.1, layers=[1])
    ours.save_pretrained(tmp_path / "ours")
    arguments = [tmp_path / "ours", tmp_path / "back", "--to", "mamba2", "--tokenizer", tmp_path / "peer"]
    assert main(["convert", *map(str, arguments)]) == 1
    assert "ignore this model's `time_step_limit`" in capsys.readouterr().err
    assert main(["convert", *map(str, arguments), "--transformers-only"]) == 0
    said = capsys.readouterr().err
    assert ("`use_bias`" in said) == bool(options)
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert back.config.pad_vocab_size_multiple == 1
    assert back.config.use_conv_bias
    assert type(back) is Mamba2ForCausalLM
    assert len(AutoTokenizer.from_pretrained(tmp_path / "back")) == 259
    close(back(IDS).logits, logits(ours))
    assert back.generation_config.suppress_tokens == list(range(259, 264))
    assert GatedSSMForCausalLM.from_pretrained(tmp_path / "back").config.decay_scales == [[1.0] * 4, [0.1] * 4]


def test_several_groups_match_transformers():
    model = tiny("ssm")
    peer = to_mamba2(model)
    if not hasattr(peer.backbone.layers[0].mixer.norm, "group_size"):
        pytest.skip("this transformers normalises across groups, unlike the official code")
    close(peer(IDS).logits, logits(model))


def test_an_ordinary_export_gives_no_warning(tmp_path, capsys):
    to_mamba2(text_model("ssm")).save_pretrained(tmp_path / "peer")  # whose `time_step_limit` is 0 to infinity
    byte_tokenizer().save_pretrained(tmp_path / "peer")
    assert main(["convert", str(tmp_path / "peer"), str(tmp_path / "back"), "--to", "mamba2"]) == 0
    assert "llama.cpp" not in capsys.readouterr().err
