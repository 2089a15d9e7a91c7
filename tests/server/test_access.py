"""The server is closed by default, keeps its clients apart, and reads the files that they mark as documents."""

import base64
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import byte_tokenizer, text_model
from selection_helpers import byte_teacher, document, fact, question, saved_selecting, selecting
from server_helpers import chat, said, serving
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from read_twice import Reader
from read_twice.server.job import Job

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")
from read_twice.server.access import require_closed  # noqa: E402
from read_twice.server.logprobs import token_logprobs  # noqa: E402
from read_twice.server.settings import ServerSettings  # noqa: E402

TOKENIZER = byte_tokenizer(chat=True)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "a.txt").write_text(document())
    Reader(selecting(), TOKENIZER, folder / "a.txt").save(folder / "manual")
    flags = "--api-key", "-", "--api-key", "other", "--allow-host", "proxy.test", "--state", folder / "manual"
    with serving(saved_selecting(folder / "model"), *flags) as client:
        client._strict_response_validation = True
        yield client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "other.test"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Host": "proxy.test:80", "Origin": "http://proxy.test:80"}, 200),
        ({"Host": "[::1]:80"}, 200),
    ],
)
def test_a_web_page_is_not_heard(client, headers, status):
    usual = {"Authorization": "Bearer -", "Content-Type": "application/json"}
    body = '{"prompt": "a", "max_tokens": 1}'
    assert (
        client._client.post(f"{client.base_url}completions", content=body, headers=usual | headers).status_code
        == status
    )


def test_beyond_loopback_it_needs_a_key_or_a_flag():
    with pytest.raises(ValueError, match="--no-api-key"):
        require_closed("0.0.0.0", ServerSettings("model"))
    for address, fields in (("::1", {}), ("::", {"is_open": True}), ("::", {"api_keys": ("a",)})):
        require_closed(address, ServerSettings("model", **fields))


def with_file(asked):
    data = f"data:text/plain;base64,{base64.b64encode(document().encode()).decode()}"
    return [{"type": "file", "file": {"filename": "a.txt", "file_data": data}}, {"type": "text", "text": asked}]


@pytest.mark.parametrize("content", [document()[:400], with_file(question("Hana"))], ids=["text", "file"])
def test_no_client_learns_what_another_sent(client, content):
    turns = [(client, {}), (client.with_options(api_key="other"), {}), (client, {"prompt_cache_key": "a"})]
    turns[1][0].model = client.model
    reused = [chat(own, content, max_tokens=1, **fields).cached > 0 for own, fields in turns * 2]
    assert reused == [False] * 3 + [True] * 3


def test_a_file_is_selected_from_and_a_question_without_a_match_is_declined(client):
    assert [own["text"] for own in chat(client, with_file(question("Emil"))).ours["sources"]] == [fact("Emil")]
    declined = chat(client, with_file("Who won the cup?"), stream=True)
    assert (declined.ours["found"], declined.text.startswith("Nothing in the documents")) == (False, True)
    assert "Nothing" not in chat(client, with_file("Who won the cup?"), extra_body={"decline": False}).text
    with pytest.raises(openai.BadRequestError, match="file_id"):
        chat(client, [{"type": "file", "file": {"file_id": "a"}}])


def test_each_request_follows_a_saved_documents_files(client):
    file = Path(client.model).with_name("a.txt")
    file.write_text(document().replace("149", "777"))
    assert chat(client, question("Hana"), model="manual").ours["sources"][0]["text"] == "Hana has code 777."
    file.unlink()
    ours = chat(client, question("Hana"), model="manual").ours
    assert (ours["sources"][0]["stale"], "a.txt is missing" in ours["warnings"][0]) == ("missing", True)


def test_a_second_turn_may_refer_to_its_own_items(client):
    request = {"model": client.model, "max_output_tokens": 3}
    *_, last = client.responses.create(**request, input="Hi", stream=True)
    (item,) = last.response.output
    turns = [[*said("Hi"), own, *said("Why?")] for own in ({"type": "item_reference", "id": item.id}, item.to_dict())]
    referred, whole = (client.responses.create(**request, input=own).usage.input_tokens for own in turns)
    assert referred == whole
    with pytest.raises(openai.BadRequestError, match="not kept"):
        client.with_options(api_key="other").responses.create(**request, input=turns[0])


@pytest.mark.parametrize("messages", [said(document() * 2), said(*["a"] * 20_001)], ids=["tokens", "messages"])
def test_a_long_prompt_has_openais_code(client, messages):
    with pytest.raises(openai.BadRequestError) as caught:
        client.post("/chat/completions", body={"messages": messages}, cast_to=object)
    assert caught.value.code == "context_length_exceeded"


@torch.no_grad()
def test_lm_eval_scores_through_it(client):
    harness = pytest.importorskip("lm_eval.models.openai_completions").LocalCompletionsAPI
    ids = TOKENIZER.encode(document()[:200])
    payload = harness._create_payload(mock.Mock(model=client.model), [ids, ids[:9]])
    scores = harness.parse_logprobs(client.completions.create(**payload).to_dict(), ctxlens=[190, 5])
    expected = selecting()(torch.tensor([ids])).logits[0].log_softmax(-1)[range(199), ids[1:]].tolist()
    assert [score for score, _ in scores] == pytest.approx([sum(expected[189:]), sum(expected[4:8])], abs=1e-3)
    (alone,) = client.completions.create(**payload | {"prompt": ids[:9], "max_tokens": 0}).choices
    stock = token_logprobs(byte_teacher(), TOKENIZER, Job(echoes=True, logprobs=1), ids[:9], [], lambda: None)
    assert alone.text == "".join(alone.logprobs.tokens) == document()[:9]
    assert alone.logprobs.token_logprobs == pytest.approx(stock["token_logprobs"], abs=1e-3)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_an_encoder_never_sees_the_token_that_is_scored():
    model, job = text_model("jrt"), Job(echoes=True, logprobs=0)
    one, other = (token_logprobs(model, TOKENIZER, job, [5, 6, 7, last], [9], lambda: None) for last in (8, 80))
    assert one["token_logprobs"][:3] == other["token_logprobs"][:3]
    logits = model(torch.tensor([[5, 6, 7, 8]]), prefix_lengths=[4]).logits[0, -1]
    assert one["token_logprobs"][-1] == pytest.approx(float(logits.log_softmax(-1)[9]), abs=1e-4)


def test_a_completion_keeps_its_first_space():
    from read_twice.server.answer import PartialAnswer
    from read_twice.server.job import Channel, Result
    from read_twice.server.prompts import Prepared
    from read_twice.text.encoding import TextGuard

    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1}, unk_token="▁a"))
    backend.decoder = decoders.Metaspace()
    guard = TextGuard(PreTrainedTokenizerFast(tokenizer_object=backend))
    answer = PartialAnswer(Job("a"), Prepared([0]), Result(), guard, Channel(lambda _: None))
    answer.add(1)
    assert answer.result.text == " b"
