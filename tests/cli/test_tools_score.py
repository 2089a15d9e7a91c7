"""`read-twice tools score`."""

import pytest
from helpers import shared_file
from tool_helpers import write_bfcl
from training_helpers import read_jsonl, write_jsonl

from read_twice.cli.main import main

OUR_NAMES = {"decoder_failed": "malformed", "decoder_success": "unwanted_call"}
BEYOND_BFCLS_DECODER = ("text_json_object", "text_prose_before", "text_python_fence")


@pytest.mark.parametrize("flags", [[], ["--strict"]])
def test_the_command_agrees_with_the_official_verdicts(flags, tmp_path):
    cases, out = shared_file("bfcl/scoring-cases.jsonl"), tmp_path / "scored.jsonl"
    assert main(["tools", "score", str(cases), "--data", str(cases.parent), "--out", str(out), *flags]) == 0
    for case, row in zip(read_jsonl(cases), read_jsonl(out), strict=True):
        assert row.items() >= case.items()
        if case["kind"] in BEYOND_BFCLS_DECODER and not flags:
            assert row["correct"], case
        else:
            assert row["correct"] == case["valid"], case
            fault = (case["error_type"] or "correct").split(":")[-1]
            assert row["reason"].split(":")[-1] == OUR_NAMES.get(fault, fault), case


def test_a_table_may_name_the_pool_and_the_kind_of_names(tmp_path, capsys):
    table, bfcl = tmp_path / "in.csv", write_bfcl(tmp_path / "bfcl")
    cells = ['"[""n.elm"", ""n.owl""]",', "\"['n.owl']\",False", "n.elm,", ",", "n.owl,TRUE"]
    table.write_text("id,output,pool,underscore_names\n" + "".join(f"simple_python_1,[n.owl()],{c}\n" for c in cells))
    assert main(["tools", "score", str(table), "--data", bfcl, "--out", str(tmp_path / "out.jsonl")]) == 0
    assert [row["hallucinated"] for row in read_jsonl(tmp_path / "out.jsonl")] == [False, False, True, True, True]
    table.write_text("id,output,underscore_names\nsimple_python_1,[],perhaps\n")
    assert main(["tools", "score", str(table), "--data", bfcl, "--out", str(tmp_path / "new.jsonl")]) == 1
    assert "in.csv:2: `underscore_names` must" in capsys.readouterr().err


def test_wrong_hallucinated_and_malformed_are_told_apart(tmp_path, capsys):
    outputs = ["[n.elm(x=1)]", "[n.elm(x=2)]", "[n.owl(x=1)]", "[n.cat(x=1)]", "[n.cat(x="]
    records = [{"ID": "simple_python_1", "Output": output, "pool": ["n.elm", "n.owl"]} for output in outputs]
    command = ["tools", "score", write_jsonl(tmp_path / "in.jsonl", records), "--data", write_bfcl(tmp_path / "bfcl")]
    assert main([*command, "--out", str(tmp_path / "out.jsonl")]) == 0
    rows = read_jsonl(tmp_path / "out.jsonl")
    flags = [[key for key in ("correct", "names_correct", "hallucinated", "malformed") if row[key]] for row in rows]
    assert flags == [["correct", "names_correct"], ["names_correct"], [], ["hallucinated"], ["malformed"]]
    assert [row["Output"] for row in rows] == outputs
    assert main([*command, "--out", str(tmp_path / "out.jsonl")]) == 1
    assert "exists" in capsys.readouterr().err

    write_jsonl(tmp_path / "in.jsonl", [*records, {"id": "simple_python_99", "output": ""}])
    assert main([*command, "--out", str(tmp_path / "new.jsonl")]) == 1
    assert "in.jsonl:6" in capsys.readouterr().err
    assert not (tmp_path / "new.jsonl").exists()
