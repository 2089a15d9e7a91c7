"""How much a question reads: one file, a few passages, or all the text."""

import pytest
from helpers import byte_tokenizer
from selection_helpers import byte_teacher, document, fact, question

from read_twice import Reader
from read_twice.documents.memory import Request
from read_twice.documents.scope import is_about_everything
from read_twice.text.frame import Exchange

TOKENIZER = byte_tokenizer(chat=True)
ROWS = [f"{n},Name{n},{'open' if n % 2 else 'shut'},{n}-Sep-03" for n in range(1, 15)]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "long.txt").write_text(document() * 2)
    (folder / "short notes.txt").write_text(document(1, ["Abel"] * 4).replace("100", "555"))
    (folder / "t.csv").write_text("\n".join(["id,owner,state,day", *ROWS]))
    return Reader(byte_teacher(), TOKENIZER, folder, slots=384)


def read_for(reader, *request, **options):
    return "\n".join(source.text for source in reader.prepare(Request(*request, **options)).sources)


def test_a_files_name_narrows_the_search_also_for_a_follow_up(reader):
    assert read_for(reader, "Which code has Abel in long.txt?") == fact("Abel")
    assert read_for(reader, "In Short Notes.txt, which code has Abel?") == "Abel has code 555."
    assert "100" not in read_for(reader, "And his code?", [Exchange("Is Abel in short notes.txt?", "Yes.")])
    assert reader.ask("any Hana in t.csv?").found is False


@pytest.mark.parametrize("asked", ["Summarise t.csv", "what is in t.csv?", "How many are in state open?"])
def test_a_question_about_everything_reads_all_of_its_file(reader, asked):
    assert read_for(reader, asked).count("owner: ") == len(ROWS)
    assert read_for(reader, asked, whole=False).count("owner: ") < len(ROWS)


@pytest.mark.parametrize("decline", [True, False])
def test_it_is_never_answered_from_passages(reader, decline):
    answer = reader.ask("List all the codes.", decline=decline)
    assert (answer.text, answer.found, "Name a shorter file" in answer.reason) == ("", False, True)
    assert reader.ask(question("Hana"), whole=True).found is False


def test_a_date_matches_however_it_is_written(reader):
    assert read_for(reader, "Whose day is September 3rd?") == "id: 3; owner: Name3; state: open; day: 3-Sep-03"


def test_a_question_about_data_points_to_the_text(reader):
    prompts = (reader.prepare(Request(f"who has 3 in {name}")) for name in ("t.csv", "long.txt"))
    assert ["text above, who has 3 in" in TOKENIZER.decode(prompt.ids) for prompt in prompts] == [True, False]


def test_the_cues_for_a_whole_text():
    whole = ["tl;dr", "Can you translate it?", "how many rows are there", "What is this about?", "give me a summary"]
    facts = ["How many retries are allowed?", "what does count() return", "How do I translate a label?"]
    assert [text for text in whole + facts if is_about_everything(text)] == whole
