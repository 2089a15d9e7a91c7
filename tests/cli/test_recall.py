"""`read-twice recall`."""

from helpers import byte_tokenizer, text_model
from study_helpers import FACTS
from training_helpers import read_jsonl, saved_text_model, write_jsonl

from read_twice.cli.main import main
from read_twice.studies.recall import evaluation, suite
from read_twice.studies.recall.prompts import WAYS


def test_recall_scores_resumes_and_averages_the_nine_columns(tmp_path, monkeypatch, capsys):
    row = {"text": "Hue: red. It is", "context": "Hue: red.", "key": "hue", "value": "red", "answers": ["red"]}
    row |= {"question": "It is", "orig_question": "What is it?"}
    monkeypatch.setattr(suite, "read_records", lambda source, *_, split: [(source, row)] * 2)
    asked = []

    def right_only_twice(model, tokenizer, rows, *args):
        asked.extend(texts := tokenizer.batch_decode(rows))
        return ["RED" if text.count("red") == 2 else "no" for text in texts]

    monkeypatch.setattr(evaluation, "first_lines", right_only_twice)
    command = ["recall", saved_text_model("ssm", tmp_path / "model"), "--out", str(tmp_path / "out"), "--device", "cpu"]
    assert main([*command, "--tasks", "FDA"]) == 0
    assert len(asked) == 8
    assert asked[0] == "Hue: red. It is. Hue:"
    assert main(command) == 0
    assert len(asked) == 36
    shown = capsys.readouterr().out
    assert "| default | 0.0 |\n| jrt | 100.0 |" in shown
    assert "| drop | jrt | 2 | 100 (34 to 100) | +100 (" in shown
    assert main([*command, "--context-length", "99"]) == 1
    assert "context_length was" in capsys.readouterr().err


def test_recall_runs_every_way_on_a_users_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(evaluation, "ANSWER_TOKENS", 4)
    folder, data = str(tmp_path / "jrt"), write_jsonl(tmp_path / "facts.jsonl", FACTS)
    text_model("jrt", encoder_length=150, prefix_pad_token_id=0).save_pretrained(folder)
    byte_tokenizer(chat=True).save_pretrained(folder)

    def recall(model, out, *extra):
        return main(["recall", model, "--data", data, "--out", str(tmp_path / out), "--device", "cpu", *extra])

    assert recall(folder, "a", "--prompts", *WAYS, "--distance", "30") == 0
    rows = {row["prompt"]: row for row in read_jsonl(tmp_path / "a/predictions.jsonl") if row["id"] == "owl"}
    read = {name: row["tokens"] - len(row["output"].encode()) for name, row in rows.items()}
    assert read["saved"] < read["default"] < read["filler"] == read["repeated"] < read["jrt"] < read["four_passes"]
    assert (read["left_pad"], read["read_twice"]) == (150, 2 * read["default"])
    assert read["iterative"] > 150
    ssm = saved_text_model("ssm", tmp_path / "ssm")
    assert recall(ssm, "b", "--prompts", "default", "saved", "--context-length", "60") == 0
    outputs = [row["output"] for row in read_jsonl(tmp_path / "b/predictions.jsonl")]
    assert outputs[:3] == outputs[3:]  # without an encoder, a saved state is a fresh prompt's
    assert recall(ssm, "c", "--prompts", "iterative") == 1
    assert "needs a JRT model" in capsys.readouterr().err
    assert recall(ssm, "d", "--window-only") == 1
    assert "Only a distilled model" in capsys.readouterr().err
