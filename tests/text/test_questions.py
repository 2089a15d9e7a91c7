"""Files of questions."""

import json

import pytest

from read_twice.text.questions import Question, read_question_list, read_questions


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", json.dumps({"Context": "It is 19.", "question": "Age? ", "answers": ["19"]})),
        ("a.json", json.dumps([{"context": "It is 19.", "question": "Age?", "answers": {"text": ["19"]}}])),
        ("a.jsonl", json.dumps({"context": "It is 19.", "question": "Age?", "answers": 19})),
        ("a.csv", "\ufeffMy questions\r\nContext;Question;Answers\r\n\r\nIt is 19.;Age?;19\r\n"),
        ("a.csv", "Context,Question,Answer\nIt is 19.,Age?,19\n"),
        ("a.csv", 'context,question,answers\nIt is 19.,Age?,"[""19""]"\n'),
    ],
)
def test_questions_are_read_as_users_save_them(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert read_questions(str(tmp_path / name)) == [Question("1", "It is 19.", "Age?", ["19"])]


@pytest.mark.parametrize("answers", [[], [""], None, [["a"]], float("nan"), "[]", "['a', 'b"])
def test_a_question_without_a_usable_answer_is_refused(answers, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"context": "a", "question": "b", "answers": answers}))
    with pytest.raises(ValueError, match=r"a.jsonl:1: .*answers"):
        read_questions(str(tmp_path / "a.jsonl"))


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ("['Ann', 'Bo']", ["Ann", "Bo"]),
        ("['Ann' 'Bo']", ["Ann", "Bo"]),
        ("[1874]", ["1874"]),
        ("1874.0", ["1874"]),
        ("[1874.0, 2.5]", ["1874", "2.5"]),
        ("{'text': array(['Ann'], dtype=object), 'answer_start': array([0], dtype=int32)}", ["Ann"]),
        ("[{'text': 'Ann', 'answer_start': 0}]", ["Ann"]),
        ("[sic] and so on", ["[sic] and so on"]),
        ("2.0", ["2.0"]),
        ("[7]", ["[7]"]),
    ],
)
def test_answers_are_read_as_pandas_saves_them(cell, answers, tmp_path):
    (tmp_path / "a.csv").write_text(f'context,question,answers\nAnn wrote 2.0 in 1874 [7].,Who?,"{cell}"\n')
    assert read_questions(str(tmp_path / "a.csv"))[0].answers == answers
    assert read_question_list(str(tmp_path / "a.csv"), "utf-8")[0]["answers"] == answers


def test_ids_may_start_at_zero_and_numbers_may_be_floats(tmp_path):
    records = [{"id": number, "context": "a", "question": "b", "answers": 1874.0} for number in range(2)]
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert read_questions(str(tmp_path / "a.json")) == [Question(name, "a", "b", ["1874"]) for name in "01"]
