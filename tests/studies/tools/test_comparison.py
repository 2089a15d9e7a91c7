"""The report that compares a study's models."""

from read_twice.studies.tools.bfcl import Entry
from read_twice.studies.tools.comparison import write_comparison
from read_twice.tools.calls import Call


def test_the_comparison_pairs_questions_and_traces_names(tmp_path):
    entries = [Entry(str(n), "", [], [Call("a.b", {})]) for n in range(4)]

    def rows(*outputs):
        fixed = {"pool": ["c", "a.b"], "retrieved": True, "malformed": False, "hallucinated": False}
        found = (fixed | dict.fromkeys(("correct", "names_correct"), text == "[a.b()]") for text in outputs)
        return [row | {"id": str(n), "output": outputs[n]} for n, row in enumerate(found)]

    first, second = rows(" [a.b(x=", "[c()]", "[old()]", "Sure"), rows("[a.b()]", "[a.b()]", "[a.b()]", "[c()]")[::-1]
    report = write_comparison(tmp_path, {"x": {2: first}, "y": {2: second}}, {"y": {2: first}}, entries, {"old"})
    assert "| x | 2 |" + " 25 (5 to 70) |" * 4 in report
    assert "| 2 | 0 (0 to 49) |" in report
    assert "| y | 2 | +75 (" in report
    assert "| y | 2 | -75 (" in report
    assert (tmp_path / "report.png").exists()
