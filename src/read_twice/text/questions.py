"""Reads files of questions, and scores answers."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from read_twice.support.checks import require
from read_twice.text.decoding import require_encodable
from read_twice.text.records import Located, is_table, read_records
from read_twice.text.tables import decoded

COLUMNS = ("context", "question", "answers")
LISTS_TEXTS = re.compile(r"""\s*(array\()?[\[({]+\s*(u?["']|np\.)""")  # such a cell that does not parse is damaged


class Question(NamedTuple):
    id: str
    context: str
    question: str
    answers: list[str]


def contains(output: str, answers: Sequence[str]) -> bool:
    """The JRT paper's metric: some answer occurs in the output, ignoring case and nothing else."""
    return any(answer.lower() in output.lower() for answer in answers)


def _records(source: str, columns: Sequence[str], encoding: str) -> Located:
    """`answer` is taken for `answers`."""
    for place, record in read_records(source, columns, encoding, "validation"):
        is_renamed = "answer" in record and _is_absent(record.get("answers"))
        yield place, record | {"answers": record["answer"]} if is_renamed else record


def _is_absent(value: Any) -> bool:
    return value in (None, "") or (isinstance(value, float) and math.isnan(value))


def read_question(record: Mapping[str, Any], place: str, is_cell: bool = False, number: str = "") -> Question:
    """`number` is its id if it has none. With `is_cell`, the record is a table's row."""
    record = {**record, "answers": record.get("answer") if _is_absent(record.get("answers")) else record["answers"]}
    missing = [name for name in COLUMNS if _is_absent(record.get(name))]
    require(not missing, f"{place}: no `{'`, `'.join(missing)}`. A record needs {', '.join(COLUMNS)}.")
    texts = [
        record["context"],
        record["question"],
        *_answers(record["answers"], place, str(record["context"]), is_cell),
    ]
    require(
        len(texts) > 2 and all(isinstance(text, str) and text.strip() for text in texts),
        f"{place}: `context` and `question` must be text, and `answers` a text or a list of texts, none empty.",
    )
    require_encodable("".join(texts), place)
    context, question, *answers = (text.strip() for text in texts)
    return Question(number if _is_absent(record.get("id")) else str(record["id"]), context, question, answers)


def read_questions(source: str, encoding: str = "utf-8-sig") -> list[Question]:
    questions: dict[str, Question] = {}
    for place, record in _records(source, COLUMNS, encoding):
        question = read_question(record, place, is_table(source), str(len(questions) + 1))
        require(
            question.id not in questions, f"{place}: the id {question.id!r} is used twice; give each question its own."
        )
        questions[question.id] = question
    require(questions, f"{source} holds no questions.")
    return list(questions.values())


def read_question_list(source: str, encoding: str) -> list[dict[str, Any]]:
    """Records of a `question`, with `id` and `answers` where they are given. Plain text has one question a line."""
    found: list[dict[str, Any]] = []
    for place, record in _records(source, ("question",), encoding):
        if record.keys() == {"text"} and isinstance(record["text"], str):
            found += [{"question": line.strip()} for line in record["text"].splitlines() if line.strip()]
            continue
        context = str(record.get("context") or "")
        answers = (
            [] if _is_absent(record.get("answers")) else _answers(record["answers"], place, context, is_table(source))
        )
        require(
            all(isinstance(text, str) and text.strip() for text in (record.get("question"), *answers)),
            f"{place}: a record needs text as its `question`, and any `answers` must be text too.",
        )
        require_encodable("".join([record["question"], *answers]), place)
        optional = {"id": record.get("id"), "answers": [answer.strip() for answer in answers]}
        kept = {name: value for name, value in optional.items() if value not in (None, "", [])}
        found.append({"question": record["question"].strip()} | kept)
    require(found, f"{source} holds no questions.")
    return found


def _answers(given: Any, place: str, context: str, is_cell: bool) -> list[Any]:
    """One answer, a list, or SQuAD's {"text": [...]}, perhaps printed as text. Text in `context` stays as it is."""
    if isinstance(given, str) and given.strip() not in context:
        given = _unprinted(given, place, is_cell)
    answers = []
    for item in _listed(given):
        answers += _listed(item.get("text")) if isinstance(item, dict) else [item]
    return [_spelled(answer, context) for answer in answers]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _unprinted(text: str, place: str, is_cell: bool) -> Any:
    if is_cell and re.fullmatch(r"\s*-?\d{1,15}\.0\s*", text):  # pandas writes 1874 so, in a column with gaps
        return float(text)
    if not (text.lstrip().startswith("[") or LISTS_TEXTS.match(text)):
        return text
    try:
        value = decoded(text, f"{place}: `answers`")
    except ValueError:
        if LISTS_TEXTS.match(text):
            raise
        return text
    return value if isinstance(value, list) or (isinstance(value, dict) and "text" in value) else text


def _spelled(answer: Any, context: str) -> Any:
    """A number as text, which a model's output can contain."""
    if type(answer) is float and answer.is_integer() and str(answer) not in context:
        return str(int(answer))
    return str(answer) if type(answer) in (int, float) and not _is_absent(answer) else answer
