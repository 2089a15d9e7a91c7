"""What belongs together is kept together, with a stock model and so by words alone, and in `generate` too."""

import random

import pytest
from helpers import byte_tokenizer
from selection_helpers import byte_teacher, document, fact, question

from read_twice import Reader
from read_twice.documents.memory import Request
from read_twice.documents.outline import split_units
from read_twice.documents.units import NO_PARENT
from read_twice.documents.vocabulary import vocabulary_from
from read_twice.text.frame import Exchange

TOKENIZER, TEACHER = byte_tokenizer(chat=True), byte_teacher()
FILLER = "\n\n".join(document(seed, []) for seed in range(12))
ROWS = "\n".join(f"| Town{n} | {100 + n} | {200 + n} |" for n in range(30))
CASES = {  # a text, a question, the passage, its context, and what must not come with them
    "heading": (
        "## Heron\n\n{f}\n\n### Warranty\n\nIt lasts 14 months.\n\n"
        "## Otter\n\n{f}\n\n### Warranty\n\nIt lasts 23 months.",
        "Warranty of the Otter?",
        "It lasts 23 months.",
        "## Otter\n### Warranty",
        "14",
    ),
    "list": (
        "{f}\n\nTo descale:\n\n1. Unplug it.\n2. Add acid.\n\n{f}",
        "How to descale?",
        "1. Unplug it.\n2. Add acid.",
        "To descale:",
        "zz",
    ),
    "faq": (
        "{f}\n\nCan I cancel?\n\nYes, until noon.\n\nWhat is there besides?\n\n{f}",
        "can i cancel",
        "Yes, until noon.",
        "Can I cancel?",
        "Srlg",
    ),
    "row": (
        f"{{f}}\n\n| Depot | Vans | Staff |\n|---|---|---|\n{ROWS}",
        "Town17?",
        "Depot: Town17; Vans: 117; Staff: 217",
        "| Depot | Vans | Staff |",
        "116",
    ),
    "changelog": (
        "1.5.0\n=====\n\n* Add hooks.\n\n1.4.2\n=====\n\n* Mend EOF.\n\nOld\n===\n\n{f}",
        "What is in 1.4.2?",
        "* Mend EOF.",
        "1.4.2",
        "hooks",
    ),
    "option": (
        "{f}\n\n-k --keep\n    Spare the input.\n\n-l --list\n    Show sizes.\n\n{f}",
        "what is -k",
        "Spare the input.",
        "-k --keep",
        "sizes",
    ),
}


def prepared(text, asked, *earlier):
    return Reader(TEACHER, TOKENIZER, text, slots=768).prepare(Request(asked, [Exchange(q, "Yes.") for q in earlier]))


def kept(text, *asked):
    return " ".join(source.text for source in prepared(text, *asked).sources)


@pytest.mark.parametrize("route", ["string", "markdown"])
@pytest.mark.parametrize("name", CASES)
def test_a_block_comes_under_its_context(name, route, tmp_path):
    text, asked, passage, context, unwanted = CASES[name]
    text, is_a_file = text.format(f=FILLER), route == "markdown" and name != "option"
    (tmp_path / "a.md").write_text(text)
    prompt = prepared(tmp_path / "a.md" if is_a_file else text, asked)
    assert [(own.text, own.context) for own in prompt.sources] == [(passage, "a.md\n" * is_a_file + context)]
    first_line = "| Town17 | 117 | 217 |" if name == "row" else passage.split("\n")[0]
    assert text.split("\n")[prompt.sources[0].line - 1].strip() == first_line
    shown = TOKENIZER.decode(prompt.ids)
    assert all(part in shown for part in (passage, *context.split("\n")))
    assert unwanted not in shown


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_tables_row_has_its_header_even_below_a_title(separator, tmp_path):
    rows = [
        "Releases",
        "",
        "version,name,notes",
        *(f"{n}.04,Name{n},none" for n in range(4, 60)),
        '4.18,Odd,"two\nlines"',
    ]
    (tmp_path / "t.csv").write_bytes("\r\n".join(rows).replace(",", separator).encode("utf-8-sig"))
    (source,) = prepared(tmp_path / "t.csv", "name of 18.04").sources
    assert (source.text, source.line) == ("version: 18.04; name: Name18; notes: none", 18)
    assert source.context.split("\n")[-1] == "version,name,notes".replace(",", separator)
    assert kept(tmp_path / "t.csv", "Odd").endswith("notes: two\nlines")


def test_a_small_function_is_whole_and_a_file_is_found_by_its_name(tmp_path):
    for name, rate in (("france", 20), ("norway", 25)):
        others = "".join(f"def step{n}(x):\n    return x + {n}\n\n\n" for n in range(30))
        (tmp_path / f"{name}.py").write_text(
            f"{others}def tax(x):\n    # a comment\n    y = x\n\n    return y * {rate}\n"
        )
    (source,) = prepared(tmp_path, "tax in norway").sources
    assert (source.context, source.text) == ("norway.py\ndef tax(x):", "# a comment\n    y = x\n\n    return y * 25")


def test_a_clause_that_stands_twice_is_cited_from_the_right_place():
    clause = "The tenant gives ninety days of notice. It is given in writing. Keys go back by noon."
    text = f"# Alder\n\n{clause}\n\n{FILLER}\n\n# Cedar\n\n{clause}"
    assert [source.line for source in prepared(text, "Notice at Cedar?").sources] == [text.count("\n") + 1]


def test_ligatures_match():
    assert kept(f"{FILLER}\n\nA \ufb01shing permit.\n\nA rowing permit.", "fishing permit?") == "A fishing permit."


@pytest.mark.parametrize(
    "asked",
    ["Which code has Hana? Which has Emil?", "Which code has Hana, and which has Emil?", "code of Hana vs Emil"],
)
def test_each_part_of_a_question_gets_its_passage(asked):
    assert kept(f"{document()}\n\nHana, Hana has a code, and which code has Hana.", asked).count(fact("Emil")) == 1


def test_a_follow_up_finds_its_new_fact():
    facts = [
        f"The {name} ferry {what} {n + m}."
        for n, name in ((10, "Tern"), (20, "Skua"))
        for m, what in enumerate(("seats", "weighs"))
    ]
    text, first = "\n\n".join([*facts, FILLER]), "How many seats has the Tern ferry?"
    assert kept(text, "What about the Skua?", first).startswith("The Skua ferry seats 20.")
    assert "Tern ferry weighs 11" in kept(text, "What does it weigh?", first)
    assert kept(text, "What does the Skua weigh?", first) == "The Skua ferry weighs 21."


def test_a_name_leads_from_one_fact_to_the_next():
    text = f"Ada Byron shares a desk with Kofi Mensah.\n\n{FILLER}\n\nKofi Mensah has code 5.\n\nKofi Lund has code 6."
    found = kept(text, "Which code has the one who shares a desk with Ada Byron?")
    assert found == "Ada Byron shares a desk with Kofi Mensah. Kofi Mensah has code 5."


@pytest.mark.parametrize("text", [document(), fact("Hana")], ids=["selected", "whole"])
def test_a_question_that_nothing_matches_is_declined_unless_the_caller_insists(text):
    reader = Reader(TEACHER, TOKENIZER, text, slots=384)
    asked = ["Who won the world cup?", question("Hana")]
    forced = reader.ask(asked[0], max_new_tokens=2, decline=False)
    declined, answered = reader.ask(asked, max_new_tokens=2)
    assert (declined.text, declined.sources, declined.found, answered.found) == ("", forced.sources, False, True)
    assert (bool(forced.text), bool(forced.sources), forced.found) == (True, True, False)
    assert answered == reader.ask(asked[1], max_new_tokens=2)


def test_any_text_is_cut_into_ordered_units_under_earlier_ones():
    vocabulary, rng = vocabulary_from(TOKENIZER), random.Random(0)
    pieces = [
        "\n",
        "\n\n",
        "  ",
        "# ",
        "- ",
        "| a | b |",
        "---",
        "```",
        "Title",
        "so on:",
        "A b. ",
        "1,2,3",
        "?",
        "é日",
        "x" * 70,
    ]
    for _ in range(300):
        tokens = vocabulary.describe(TOKENIZER.encode("".join(rng.choices(pieces, k=rng.randint(0, 30)))))
        units = split_units(tokens, range(len(tokens)), 48)
        assert all(0 < unit.size <= 48 for unit in units)
        assert all(first.end <= second.start for first, second in zip(units, units[1:], strict=False))  # noqa: RUF007
        assert all(unit.parent in [NO_PARENT, *(own.start for own in units[:n])] for n, unit in enumerate(units))
        covered = {place for unit in units for place in range(unit.start, unit.end)}
        assert all(place in covered for place, token in enumerate(tokens) if token.is_letters)
