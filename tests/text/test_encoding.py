"""Users' text stays text, and the tokenizer stays as it was."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import byte_tokenizer, text_model
from tokenizer_helpers import STYLES, styled_tokenizer
from transformers import ByT5Tokenizer

from read_twice import DataCollatorForSFT, Reader, jrt_prompt
from read_twice.documents.vocabulary import blank_line, vocabulary_from
from read_twice.text.encoding import TextGuard
from read_twice.training.corpus import blocks


def encode_chat(tokenizer, messages, **options):
    guard = TextGuard(tokenizer)
    hidden = {name: value if name == "chat_template" else guard.hide(value) for name, value in options.items()}
    return guard.encode(
        tokenizer.apply_chat_template(guard.hide(messages), tokenize=False, add_generation_prompt=True, **hidden)
    )


def chat(text):
    return [{"role": "system", "content": "the thing "}, {"role": "user", "content": text}]


@pytest.mark.parametrize("style", STYLES)
def test_a_chat_has_the_templates_own_ids_around_a_users_special_token(style):
    tokenizer = styled_tokenizer(style)

    def expected(text):
        return tokenizer.apply_chat_template(chat(text), add_generation_prompt=True)["input_ids"]

    # To this tokenizer <|end|> is text. Its twin must read it so although it is special there.
    twin = styled_tokenizer(style)
    twin.add_special_tokens({"pad_token": "<|end|>"})
    for text in ("the <tag> a", "<|end|>", "a <|end|>\n<|end|> 9"):
        assert encode_chat(twin, chat(text)) == expected(text)
    assert TextGuard(tokenizer).start_tokens == [tokenizer.convert_tokens_to_ids("<|start|>")]


def test_tools_and_documents_stay_text_through_a_templates_filters():
    template = "<|start|>{{ tools | tojson(ensure_ascii=true) }}{{ documents[0].text | trim }}<|end|>"
    options = {"tools": [{"<|end|>": "<|pad|>"}], "documents": [{"text": " <|start|>"}], "chat_template": template}
    ids = encode_chat(tokenizer := byte_tokenizer(), chat("Hi"), **options)
    assert [token for token in ids if token > 255] == [256, 257]
    assert tokenizer.decode(ids) == '<|start|>[{"<|end|>": "<|pad|>"}]<|start|><|end|>'


def test_a_tokenizer_written_in_python():
    tokenizer = ByT5Tokenizer(extra_ids=0, chat_template="{{ messages[1].content }}</s>")
    assert encode_chat(tokenizer, chat("a</s>")) == [*(3 + byte for byte in b"a</s>"), 1]
    assert [list(pieces) for pieces in TextGuard(tokenizer).each(["a", "b"])] == [[[100]], [[101]]]


@pytest.mark.filterwarnings("ignore:This text is longer")
@pytest.mark.parametrize(
    "use",
    [
        lambda tokenizer: jrt_prompt(tokenizer, ["A <|end|>.", "B."], "Why?").input_ids.tolist(),
        lambda tokenizer: jrt_prompt(tokenizer, "A <|end|>.", "Why?", chat=False).input_ids.tolist(),
        lambda tokenizer: Reader(text_model("ssm"), tokenizer, "A <|end|>.").ask("Why?", max_new_tokens=2),
        lambda tokenizer: blocks(["One <|end|>.", "Two."], tokenizer, 4).tokens,
        lambda tokenizer: (blank_line(tokenizer), vocabulary_from(tokenizer).describe(range(259))),
        lambda tokenizer: DataCollatorForSFT(tokenizer)(
            [{"messages": [*chat("A <|end|>"), {"role": "assistant", "content": "B"}]}]
        )["input_ids"].tolist(),
    ],
)
def test_the_tokenizers_settings_are_neither_changed_nor_felt(use):
    tokenizer = byte_tokenizer(chat=True)
    tokenizer("a", truncation=True, max_length=3, padding="max_length", split_special_tokens=True)
    backend = tokenizer.backend_tokenizer
    before = backend.to_str(), backend.encode_special_tokens, repr(tokenizer)
    assert use(tokenizer) == use(byte_tokenizer(chat=True))
    assert (backend.to_str(), backend.encode_special_tokens, repr(tokenizer)) == before


def test_threads_share_a_tokenizer():
    tokenizer, interval = byte_tokenizer(chat=True), sys.getswitchinterval()

    def prompt(_):
        return jrt_prompt(tokenizer, "A <|end|> b. " * 20, "Why?").input_ids.tolist()

    expected = prompt(0)
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(prompt, range(160))) == [expected] * 160
    finally:
        sys.setswitchinterval(interval)
