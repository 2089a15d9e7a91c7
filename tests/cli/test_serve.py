"""What `serve` does with each kind of model, and with its own flags."""

import pytest
from helpers import byte_tokenizer, text_model
from hybrid_models import tiny_hybrid
from peft import LoraConfig, get_peft_model
from selection_helpers import (
    SLOTS,
    SYNONYM_FACT,
    SYNONYM_QUESTION,
    byte_teacher,
    chat_ids,
    document,
    fact,
    question,
    saved_embedder,
    selecting,
)
from server_helpers import chat, generated, in_letters, said, served_by_a_process, serving, start

from read_twice import Reader
from read_twice.documents.memory import Request
from read_twice.server import service

openai = pytest.importorskip("openai")

TOKENIZER = byte_tokenizer(chat=True)
TOOLS = [{"type": "function", "function": {"name": "area"}}]


def saved(model, folder):
    in_letters(model, TOKENIZER).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return model


def test_a_converted_model_reads_a_long_prompt_whole_and_reuses_it(tmp_path):
    teacher, prompts = in_letters(byte_teacher(), TOKENIZER), [f"{document()}\n\n{end}" for end in ("Sum up.", "Why?")]
    saved(selecting(), tmp_path)
    with serving(tmp_path) as client:
        first, second = (chat(client, prompt) for prompt in prompts)
        with pytest.raises(openai.BadRequestError, match="reads at most 2,048"):
            chat(client, document() * 2)
    assert [first.text, second.text] == [generated(teacher, TOKENIZER, chat_ids(prompt)) for prompt in prompts]
    assert (first.cached, first.ours["sources"], first.ours["warnings"]) == (0, [], [])
    assert second.cached > len(document()) - 256


@pytest.mark.parametrize("converted", [True, False])
def test_the_server_keeps_the_passages_that_reader_keeps(converted, tmp_path, monkeypatch):
    model, read = saved(selecting() if converted else byte_teacher(), tmp_path), []
    text, asked = document().replace("Hana", "Hana\u0301"), [question("Haná"), question("Emil"), "Who else?"]
    reader = Reader(model, TOKENIZER, text, slots=SLOTS)
    reader.save(tmp_path / "manual.safetensors")
    arguments = service.generate_arguments
    monkeypatch.setattr(service, "generate_arguments", lambda *given: read.append(given[2][0]) or arguments(*given))
    with serving(tmp_path, "--slots", SLOTS, "--state", tmp_path / "manual.safetensors") as client:
        for each in asked:
            chat(client, each, model="manual", max_tokens=1, extra_body={"decline": False})
            expected = reader.prepare(Request(each)).ids
            assert read[-1] == expected
    assert fact("Hana").replace("Hana", "Haná") in TOKENIZER.decode(read[0])


def test_an_embedder_picks_from_a_saved_document_and_serves_embeddings(tmp_path):
    model, state = saved(text_model("ssm"), tmp_path), tmp_path / "manual.safetensors"
    Reader(model, TOKENIZER, f"{document()}\n\n{SYNONYM_FACT}", slots=256, embedder=None).save(state)
    with serving(tmp_path, "--state", state, "--embedder", saved_embedder(tmp_path / "embedder")) as client:
        answer = chat(client, SYNONYM_QUESTION, model="manual")
        vectors = client.embeddings.create(model=client.model, input=["physician", "doctor"]).data
    assert [vector.embedding for vector in vectors] == [[0, 1, 0]] * 2
    assert [source["text"] for source in answer.ours["sources"]] == [SYNONYM_FACT]


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_repeated_prompt_has_only_its_share_of_the_slots_for_tools(is_saved, tmp_path):
    model = selecting()
    model.generation_config.prompt_repeats = 2 if is_saved else 1
    saved(model, tmp_path)
    twice, once = ({"generation_config": {"prompt_repeats": count}} for count in (2, 1))
    with serving(tmp_path, "--chat-template", "with-tools") as client:
        assert SLOTS // 2 < chat(client, "Hi " * 20, tools=TOOLS, extra_body=once).prompt <= SLOTS
        with pytest.raises(openai.BadRequestError, match="there are 192 slots"):
            chat(client, "Hi " * 20, tools=TOOLS, extra_body={} if is_saved else twice)


@pytest.mark.slow
def test_the_command_serves_from_its_own_process_and_ends_on_sigterm(tmp_path):
    model = saved(byte_teacher(), tmp_path)
    with served_by_a_process(tmp_path, "--slots", 256) as client:
        answer = chat(client, f"{document()}\n\n{question('Hana')}")
        stream = client.chat.completions.create(model=client.model, messages=said("Hi"), max_tokens=2000, stream=True)
        client.process.terminate()
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)
        client.process.wait(30)
    assert answer.text == generated(model, TOKENIZER, chat_ids(f"{document()}\n\n{question('Hana')}"))


@pytest.mark.parametrize(
    "build",
    [selecting, lambda: text_model("jrt"), lambda: tiny_hybrid("bamba", vocab_size=259)],
    ids=["skim", "state", "hybrid"],
)
def test_a_saved_document_is_served_as_a_model(build, tmp_path):
    reader = Reader(saved(build(), tmp_path), TOKENIZER, document()[:900])
    reader.save(tmp_path / "manual.safetensors")
    first = reader.ask(question("Abel"), max_new_tokens=6)
    second = reader.ask(question("Carlos"), history=[first], max_new_tokens=6)
    with serving(tmp_path, "--state", tmp_path / "manual.safetensors") as client:
        assert [model.id for model in client.models.list()] == [client.model, "manual"]
        answer = chat(client, first.question, model="manual")
        assert (answer.text, answer.cached) == (first.text, reader.tokens)
        assert answer.prompt > answer.cached
        assert (
            chat(client, first.question, first.text, second.question, model="manual", stream=True).text == second.text
        )
        assert [source["text"] for source in answer.ours["sources"]] == [source.text for source in first.sources]
        told = chat(
            client, model="manual", messages=[{"role": "system", "content": "Be brief."}, *said(first.question)]
        )
        assert told.prompt > answer.prompt + len("Be brief.")
        called = chat(
            client,
            "Area?",
            model="manual",
            tools=TOOLS,
            tool_choice="required",
            max_tokens=10,
            parallel_tool_calls=False,
        )
        assert called.calls == [("area", "{}")]

        other = Reader(reader.model, TOKENIZER, document(seed=1)[:800])
        other.save(tmp_path / "manual.safetensors", overwrite=True)
        assert chat(client, first.question, model="manual").cached == other.tokens
        (tmp_path / "manual.safetensors").unlink()
        assert "earlier file" in chat(client, first.question, model="manual").ours["warnings"][0]


def test_an_adapter_is_served(tmp_path, capfd):
    base = saved(text_model("jrt"), tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    adapted = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    with serving(tmp_path / "adapter") as client:
        assert chat(client, "Hi").text == generated(adapted, TOKENIZER, chat_ids("Hi"))
    assert "encoder reads the first 12 tokens" in capfd.readouterr().err


def test_a_foreign_model_is_served_and_said_to_reuse_nothing(tmp_path, capfd):
    model, text = saved(byte_teacher(), tmp_path), document()[:300]
    with serving(tmp_path) as client:
        answers = [chat(client, text) for _ in range(2)]
    assert [(a.text, a.cached) for a in answers] == [(generated(model, TOKENIZER, chat_ids(text)), 0)] * 2
    assert capfd.readouterr().err.count("never reused") == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--state", "other.safetensors"], "other.safetensors: This state was written by another model"),
        (["--state", "missing"], "missing is not a file"),
        (["--state", "other.safetensors"] * 2, "Two models"),
        (["--cache-mib", "-1"], "at least 0"),
    ],
)
def test_a_bad_start_ends_with_one_line(flags, cause, tmp_path, monkeypatch, capfd):
    saved(text_model("ssm"), tmp_path / "model")
    Reader(text_model("ssm", seed=1), TOKENIZER, "A text.").save(tmp_path / "other.safetensors")
    monkeypatch.chdir(tmp_path)
    assert start("model", *flags) == 1
    printed = capfd.readouterr().err
    assert cause in printed.splitlines()[-1]
    assert "Traceback" not in printed
