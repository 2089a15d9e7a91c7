"""`Reader`, with a model that selects and with those that keep a state."""

from dataclasses import replace

import pytest
import torch
from document_helpers import docx, pdf
from helpers import byte_tokenizer, close, text_model
from hybrid_models import text_hybrid
from peft import LoraConfig, get_peft_model
from selection_helpers import NAMES, byte_teacher, chat_ids, document, fact, question, selecting, text_of, tiny_embedder

from read_twice import Answer, Passage, Reader, jrt_prompt
from read_twice.documents import corpus, index, states
from read_twice.documents import reader as reader_module
from read_twice.documents.memory import Request
from read_twice.text import encoding as encoding_module
from read_twice.text import prompt as prompt_module

TOKENIZER, DOCUMENT, SHORT = byte_tokenizer(chat=True), document(), {"max_new_tokens": 4}


def written(model, ids):
    output = model.generate(ids, eos_token_id=257, **SHORT)
    return TOKENIZER.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def test_an_answer_is_what_the_model_writes_after_the_sources_and_the_question():
    model, questions = selecting(), [question(name) for name in NAMES[:5]]
    reader = Reader(model, TOKENIZER, DOCUMENT, system="Be brief.")
    answers = reader.ask(questions, batch_size=2, **SHORT)
    assert answers[3] == reader.ask(questions[3], **SHORT)
    for name, answer in zip(NAMES, answers, strict=False):
        assert [source.text for source in answer.sources] == [fact(name)]
        ids = chat_ids(f"{fact(name)}\n\n{question(name)}", system="Be brief.")
        assert (answer.text, answer.question) == (written(model, ids), question(name))


def test_sources_name_their_document_and_line_however_it_was_saved():
    windows = "\ufeff" + ("\n" + document(1, NAMES[6:])).replace("\n", "\r\n")
    reader = Reader(selecting(), TOKENIZER, [document(0, NAMES[:6])])
    reader.ask(question("Abel"), **SHORT)
    first, later = reader.read(windows, "second.txt").ask([question("Bianca"), question("Hana")], **SHORT)
    assert first.sources == [Passage(fact("Bianca"), "1", 7)]
    assert later.sources == [Passage(fact("Hana"), "second.txt", 8, context="second.txt")]


def test_sources_name_their_file_and_page_in_a_saved_reader_too(tmp_path):
    pytest.importorskip("pypdfium2")
    (folder := tmp_path / "folder").mkdir()
    (folder / "a.pdf").write_bytes(pdf(document(0, NAMES[:2]), f"Heading.\n\n\n{fact('Carlos')}"))
    (folder / "b.docx").write_bytes(docx("Heading.", fact("Dalia")))
    (text := tmp_path / "c.txt").write_text(document(1, NAMES[6:]), "utf-16")
    model, asked = selecting(), [question(name) for name in ("Carlos", "Dalia", "Hana")]
    reader = Reader(model, TOKENIZER, folder).read(text, encoding="utf-16")
    answers = reader.ask(asked, **SHORT)
    assert [answer.sources for answer in answers] == [
        [Passage(fact("Carlos"), str(folder / "a.pdf"), 2, 2, "a.pdf")],
        [Passage(fact("Dalia"), str(folder / "b.docx"), 3, context="b.docx")],
        [Passage(fact("Hana"), str(text), 7, context="c.txt")],
    ]
    reader.save(tmp_path / "saved")
    loaded = Reader.load(tmp_path / "saved", model, TOKENIZER, [folder, text], encoding="utf-16")
    assert loaded.ask(asked, **SHORT) == answers


def test_accents_match_however_they_were_saved():
    for saved, asked in (("Hana\u0301", "Haná"), ("Haná", "Hana\u0301")):
        answer = Reader(selecting(), TOKENIZER, DOCUMENT.replace("Hana", saved)).ask(question(asked), **SHORT)
        assert [source.text for source in answer.sources] == [fact("Hana").replace("Hana", "Haná")]


def test_too_many_tokens_are_refused_before_any_is_skimmed(monkeypatch):
    monkeypatch.setattr(index, "MAX_TOKENS", len(DOCUMENT) + 10)
    reader = Reader(selecting(), TOKENIZER, "First.")
    monkeypatch.setattr(reader._memory, "_split", None)
    with pytest.raises(ValueError, match=r"With b, there are more than the [\d,]+ tokens"):
        reader.read([DOCUMENT, "Second."], ["a", "b"])
    assert reader.tokens == 6


@pytest.mark.filterwarnings("ignore:This text is longer")
@pytest.mark.parametrize(
    ("kind", "fields", "repeats"),
    [("ssm", {}, 1), ("ssm", {}, 2), *(("jrt", {"encoder_length": length}, 1) for length in (12, 600, None))],
)
def test_a_state_is_the_same_when_it_is_read_in_instalments(kind, fields, repeats, monkeypatch):
    model, texts = text_model(kind, **fields), [DOCUMENT[:900], f"<|end|>{DOCUMENT[:400]}"]
    model.generation_config.prompt_repeats = repeats
    whole = Reader(model, TOKENIZER, texts)._memory.cache
    for module, name, value in (
        (encoding_module, "PIECE", 200),
        (encoding_module, "OVERLAP", 40),
        (states, "INSTALMENT", 100),
    ):
        monkeypatch.setattr(module, name, value)
    parts = Reader(model, TOKENIZER, texts)._memory.cache
    assert parts.snapshot.history == whole.snapshot.history
    close(*(model(torch.tensor([[5, 6]]), cache=cache).logits for cache in (parts, whole)))


@pytest.mark.parametrize("kind", ["selecting", "ssm"])
def test_repeats_keep_to_the_limits_of_a_prompt_and_of_a_batch(kind, monkeypatch):
    reader = Reader(selecting() if kind == "selecting" else text_model(kind), TOKENIZER, "One. Two.")
    asked = ["Why?", "What then?", "Who?"]
    together = reader.ask(asked, repeats=2, **SHORT)
    monkeypatch.setattr(reader_module, "BATCH_TOKENS", 60)
    monkeypatch.setattr(prompt_module, "MAX_CHARACTERS", 100)
    assert reader.ask(asked, repeats=2, **SHORT) == together
    for long, repeats in (("Why?", 10), ("Why? " * 20, 2)):
        with pytest.raises(ValueError, match="at most 100 characters"):
            reader.ask(long, repeats=repeats)


def test_documents_that_fit_are_read_whole_as_the_teacher_would():
    answer = Reader(selecting(), TOKENIZER, ["One. Two <|end|>", "Three."]).ask("What?", repeats=2, **SHORT)
    assert answer.text == written(
        byte_teacher(), jrt_prompt(TOKENIZER, "One. Two <|end|>\n\nThree.", "What?").input_ids
    )
    assert [source.text for source in answer.sources] == ["One. Two <|end|>", "Three."]


def test_the_prompt_holds_the_history_the_cue_and_the_repeats_and_text_stays_text():
    reader, asked = Reader(selecting(), TOKENIZER, DOCUMENT), question("Hana")

    def prompt(*args):
        return reader.prepare(Request(*args)).ids

    old = [replace(reader.ask(asked, **SHORT), text="149")]
    assert fact("Hana") in [source.text for source in reader.ask("And her code?", history=old, **SHORT).sources]
    assert (
        prompt(asked, [("Old " * 90, "No"), ("Hi", "Yo")])
        == chat_ids("Hi", "Yo", f"{fact('Hana')}\n\n{asked}")[0].tolist()
    )
    assert (
        prompt(asked, (), "It is", 2) == jrt_prompt(TOKENIZER, fact("Hana"), asked, cue="It is").input_ids[0].tolist()
    )
    assert prompt(f"{asked} <|end|> read-twice-message").count(257) == 1


@pytest.mark.parametrize("options", [{"prompt_repeats": 2}, {"prefix_strategy": "read_twice"}, {}], ids=str)
def test_what_is_cited_is_what_is_read_when_generate_repeats_the_prompt(options):
    model, read = selecting(), []
    model.generation_config.prompt_repeats = 1 if options else 2
    reader = Reader(model, TOKENIZER, DOCUMENT)
    model.model.embed_tokens.register_forward_hook(lambda _, args, __: read.append(text_of(args[0])))
    answer = reader.ask(question("Hana"), max_new_tokens=1, prefill_chunk_size=999, **options)
    once = chat_ids("\n\n".join([*(source.text for source in answer.sources), answer.question]))
    assert read[-1] == 2 * text_of(once)


STOCK = {"head_dim": 8, "pad_token_id": 258, "bos_token_id": 256}
WITHOUT_SLOTS = {
    "jrt": lambda: text_model("jrt", encoder_length=None),
    "ssm": lambda: text_model("ssm"),
    "granite": lambda: text_hybrid("granitemoehybrid"),
    **{kind: lambda kind=kind: byte_teacher(kind, **STOCK) for kind in ("llama", "gemma3_text", "phi3")},
}


@pytest.mark.parametrize("kind", WITHOUT_SLOTS)
def test_any_model_reads_only_what_its_slots_hold(kind):
    model = WITHOUT_SLOTS[kind]()
    reader = Reader(model, TOKENIZER, [document(0, NAMES[:6]), document(1, NAMES[6:])], slots=256)
    answers = reader.ask([question("Hana"), question("Bianca")], **SHORT)
    assert [answer.sources for answer in answers] == [
        [Passage(fact("Hana"), "2", 7)],
        [Passage(fact("Bianca"), "1", 7)],
    ]
    assert answers[0].text == written(model, chat_ids(f"{fact('Hana')}\n\n{question('Hana')}"))


def test_a_transformer_without_slots_reads_everything_for_each_question():
    model = byte_teacher()
    reader = Reader(model, TOKENIZER, ["One.", "Two."])
    first = reader.ask("What?", **SHORT)
    assert first == Answer(written(model, chat_ids("One.\n\nTwo.\n\nWhat?")), [], "What?")
    later = reader.ask("Why?", history=[replace(first, text="Owls")], **SHORT)
    assert later.text == written(model, chat_ids("What?", "Owls", "One.\n\nTwo.\n\nWhy?"))


def test_a_converted_model_takes_fewer_slots_than_its_own():
    reader = Reader(selecting(), TOKENIZER, DOCUMENT, slots=200)
    assert 100 < len(reader.prepare(Request("Nothing matches?")).ids) <= 160


def test_small_documents_are_scored_in_as_few_blocks_as_one_large_one(monkeypatch):
    monkeypatch.setattr(corpus, "BLOCK_ROWS", 20)
    reader = Reader(selecting(), TOKENIZER, embedder=tiny_embedder())
    for text in DOCUMENT.split("\n\n"):
        reader.read(text)
    assert [len(keys) // 20 for keys in reader._memory.corpus.stored["embedder"]] == [1, 1, 0]


def test_a_state_is_continued_through_documents_and_a_conversation():
    model = text_model("ssm")
    reader = Reader(model, TOKENIZER, ["One.", "Two."], system="Be brief.")
    first = reader.ask("What?", **SHORT)
    assert (first.text, first.sources) == (written(model, chat_ids("One.\n\nTwo.\n\nWhat?", system="Be brief.")), [])
    chat = chat_ids("One.\n\nTwo.\n\nWhat?", "Owls", "Why?", system="Be brief.")
    assert reader.ask("Why?", history=[replace(first, text="Owls")], **SHORT).text == written(model, chat)


@pytest.mark.parametrize(("kind", "span"), [("ssm", "2,048"), ("jrt", "12"), ("hybrid", "7")])
def test_a_model_that_cannot_select_warns_of_a_long_document(kind, span):
    with pytest.warns(UserWarning, match=f"longer than the {span} tokens"):
        Reader(text_model(kind), TOKENIZER, DOCUMENT * 2)


def test_an_adapter_reads_and_answers():
    model = get_peft_model(selecting(), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    answer = Reader(model, TOKENIZER, DOCUMENT).ask(question("Hana"), **SHORT)
    assert answer.text == written(model, chat_ids(f"{fact('Hana')}\n\n{question('Hana')}"))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda reader: reader.ask("Hm?"), "holds no document"),
        (lambda reader: reader.read(["Fine.", " \n"]), "Document 2 is empty"),
        (lambda reader: reader.read(b"Bytes."), "must be a string"),
        (lambda reader: reader.read("\ud83d"), "surrogate"),
        (lambda reader: reader.read(["a", "b"], "one name"), "1 `names` for 2"),
        (lambda reader: reader.read(DOCUMENT).ask(" "), "question is empty"),
        (lambda reader: reader.read(DOCUMENT).ask("Why? " * 80), "Shorten the question"),
        (lambda reader: reader.read(DOCUMENT).ask("Why?", num_return_sequences=2), "one text a question"),
        (lambda _: Reader(byte_teacher(), TOKENIZER, slots=2049), "at most 2,048 tokens"),
        (lambda _: Reader(byte_teacher(), TOKENIZER, slots=8), "at least 64"),
        (lambda _: Reader(byte_teacher(), TOKENIZER, embedder="any"), "give `slots`"),
        (lambda _: Reader(byte_teacher().model, TOKENIZER), "causal language model"),
        (lambda _: Reader(byte_teacher(), TOKENIZER, 2 * DOCUMENT), "Give `slots`"),
        (lambda _: Reader(byte_teacher(), TOKENIZER, "Text.").save("unused"), "Give `slots`"),
        (lambda _: Reader(selecting(), TOKENIZER, chat_template_kwargs={"tone": 1}), "no variable `tone`"),
        (lambda _: Reader(selecting(), byte_tokenizer(), system="Hi"), "needs a chat template"),
    ],
)
def test_bad_input_is_named(use, message):
    with pytest.raises((ValueError, TypeError), match=message):
        use(Reader(selecting(), TOKENIZER))
