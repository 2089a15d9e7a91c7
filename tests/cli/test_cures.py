"""An error names only a cure that works for the case at hand."""

import pytest
from helpers import byte_tokenizer
from selection_helpers import saved_selecting
from training_helpers import saved_text_model

from read_twice.cli.main import main
from read_twice.text.templates import set_chat_template


@pytest.mark.parametrize("command", ["sft ./m --data x.jsonl --output_dir", "distill --data x.jsonl --split a ./m"])
def test_resuming_is_not_advised_for_a_folder_that_holds_no_run(command, tmp_path, capsys):
    assert main([*command.split(), saved_text_model("ssm", tmp_path)]) == 1
    assert capsys.readouterr().err.endswith("Choose another path, or empty it.\n")


def test_more_slots_come_from_the_teacher(tmp_path, capsys):
    assert main(["convert", saved_selecting(tmp_path / "model"), str(tmp_path / "more"), "--slots", "512"]) == 1
    assert "converted already; give the Transformer that it was made from" in capsys.readouterr().err


def test_a_template_is_not_read_with_the_datas_encoding(tmp_path):
    (path := tmp_path / "chat.jinja").write_text("Café", "cp1252")
    with pytest.raises(ValueError, match="Save the template as UTF-8"):
        set_chat_template(byte_tokenizer(), str(path))
