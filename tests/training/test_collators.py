import pytest
import torch
from helpers import byte_tokenizer, close, hub_tokenizer, text_model, tiny_config, tokens
from training_helpers import CHAT, DOCUMENTS, PAIRS, trainable

from read_twice import DataCollatorForJRT, DataCollatorForSFT

LONG = [{"input_ids": row} for row in tokens(200, 80).tolist()]
CONFIG = tiny_config("jrt", mask_token_id=63, encoder_length=60)


def test_the_papers_fixed_prefix():
    batch, clean = DataCollatorForJRT(CONFIG, prefix_length=40)(LONG), tokens(200, 80)
    masked = batch["input_ids"] == 63
    assert masked[:, :40].sum(1).tolist() == [6] * 200
    assert not masked[:, 40:].any()
    assert masked[:, :40].any(0).all()
    assert torch.equal(batch["mlm_targets"], clean.masked_fill(~masked, -100))
    assert torch.equal(batch["labels"], clean.masked_fill(batch["prefix_mask"], -100))
    assert batch["prefix_mask"].sum(1).tolist() == [40] * 200
    output = text_model("jrt", mask_token_id=63, encoder_length=60)(**batch, num_items_in_batch=200 * 40)
    close(output.loss, (output.ntp_loss + 0.25 * output.mlm_loss) / 1.25)


def test_each_document_draws_its_prefix_and_each_epoch_draws_again():
    collator = DataCollatorForJRT(CONFIG)
    batch = collator(LONG)
    lengths = batch["prefix_mask"].sum(1)
    assert 1 <= lengths.min() <= 3
    assert 58 <= lengths.max() <= 60
    assert batch["mlm_weights"].sum() / (batch["labels"] != -100).sum() == pytest.approx(1, abs=0.15)
    assert torch.equal(collator(LONG[7:9])["input_ids"], batch["input_ids"][7:9])
    collator.epoch = 1
    assert not torch.equal(collator(LONG)["prefix_mask"], batch["prefix_mask"])


@pytest.mark.parametrize("prefix_length", [None, 40])
def test_only_a_share_of_the_documents_has_a_prefix(prefix_length):
    options = {"prefix_length": prefix_length, "mlm_probability": 0.6}
    every, some = (DataCollatorForJRT(CONFIG, **options, prefix_share=share)(LONG) for share in (1, 0.25))
    causal = some["prefix_mask"].sum(1) == 1
    assert 130 <= causal.sum() <= 170
    assert torch.equal(some["labels"][causal, 1:], tokens(200, 80)[causal, 1:])
    assert (some["mlm_targets"][causal] == -100).all()
    assert all(torch.equal(some[name][~causal], every[name][~causal]) for name in ("input_ids", "labels"))


def test_a_batch_without_prefixes_still_reaches_every_weight():
    model = trainable("jrt").train()
    model(**DataCollatorForJRT(model.config, prefix_share=1e-9)(DOCUMENTS)).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("share", [0, 1.5, float("nan"), "half"])
def test_an_impossible_share_is_refused(share):
    with pytest.raises(ValueError, match="prefix_share"):
        DataCollatorForJRT(CONFIG, prefix_share=share)


@pytest.mark.parametrize("kind", ["based", "ssm"])
def test_a_model_without_an_encoder_learns_every_token(kind):
    batch = DataCollatorForJRT(tiny_config(kind))(LONG[:2])
    assert "mlm_targets" not in batch
    assert torch.equal(batch["labels"][:, 1:], batch["input_ids"][:, 1:])


@pytest.mark.parametrize("backend", ["reference", "torch", "cpu"], indirect=True)
@pytest.mark.parametrize("kind", ["jrt", "based", "ssm"])
def test_packing_keeps_the_loss(kind, backend):
    model, data = trainable(kind).train(), [*DOCUMENTS[:3], {"input_ids": [5]}]
    padded, packed = (DataCollatorForJRT(model.config, packing=packing)(data) for packing in (False, True))
    assert packed["input_ids"].shape == (1, 61)
    close(model(**packed).loss, model(**padded).loss)


def rows(batch, tokenizer):
    """Each row's prefix and its supervised text."""
    return [
        (tokenizer.decode(ids[prefix]), tokenizer.decode(labels[labels != -100]))
        for ids, labels, prefix in zip(batch["input_ids"], batch["labels"], batch["prefix_mask"], strict=True)
    ]


def test_only_answers_are_supervised():
    tokenizer = byte_tokenizer(chat=True)
    first = "<|start|>user\nHi<|end|>\n<|start|>assistant\n"
    second = f"{first}Yo<|end|>\n<|start|>user\nBye <|end|><|end|>\n<|start|>assistant\n"
    batch = DataCollatorForSFT(tokenizer)([PAIRS[1], {"messages": CHAT}, {"prompt": CHAT[:3], "completion": CHAT[3:]}])
    last = (second, "Ok<|end|>\n")
    assert rows(batch, tokenizer) == [("1 and o:", " 2!<|end|>"), (first, "Yo<|end|>\n"), last, last]
    assert batch["input_ids"][2].tolist().count(tokenizer.eos_token_id) == 4  # the one in the message stays text


@pytest.mark.parametrize("key", ["labels", "assistant_masks", "completion_mask"])
def test_tokenized_chats_split_into_answers(key):
    tokenizer, flags = byte_tokenizer(), [0, 0, 1, 1, 0, 1, 0]
    ids = tokenizer.encode("abcdefg")
    column = [token if flag else -100 for token, flag in zip(ids, flags, strict=True)] if key == "labels" else flags
    batch = DataCollatorForSFT(tokenizer)([{"input_ids": ids, key: column}])
    assert rows(batch, tokenizer) == [("ab", "cd"), ("abcde", "f")]


def test_the_prefix_is_the_prompt_that_generate_would_get():
    tokenizer = hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    batch = DataCollatorForSFT(tokenizer)([{"messages": [CHAT[0], {"role": "assistant", "content": "\n\nYo"}]}])
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]
    assert batch["input_ids"][batch["prefix_mask"]].tolist() == prompt


@pytest.mark.parametrize("packing", [False, True])
def test_left_padded_training_matches_left_padded_generation(packing):
    model, tokenizer = text_model("jrt"), byte_tokenizer()
    batch = DataCollatorForSFT(tokenizer, packing, left_pad_for=model.config)([PAIRS[1], PAIRS[7]])
    prompt = tokenizer(PAIRS[1]["prompt"], return_tensors="pt")
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    close(model(**batch).logits[0, 11], model.generate(**prompt, prefix_strategy="left_pad", **options).logits[0][0])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({}, "remove_unused_columns"),
        ({"prompt": "a"}, "but has prompt"),
        ({"prompt": "a", "completion": 3}, "`completion` must be text"),
        ({"messages": CHAT[:1]}, "no assistant message"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "needs a `role`"),
        ({"messages": [{"role": "user"}]}, "needs text"),
        ({"input_ids": [1, 2, 3], "labels": [1, 2, 3]}, "where its answer is"),
    ],
)
def test_bad_records_are_named(record, message):
    with pytest.raises(ValueError, match=message):
        DataCollatorForSFT(byte_tokenizer(chat=True))([record])


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="mask_token_id"):
        DataCollatorForJRT(tiny_config("jrt"))
    with pytest.raises(ValueError, match="encoder_length"):
        DataCollatorForJRT(CONFIG, prefix_length=61)
