"""What `generate` keeps of a prompt that is longer than the slots."""

import random
import warnings
from unittest import mock

import pytest
import torch
from helpers import byte_tokenizer, close, tiny, tokens
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from selection_helpers import SLOTS, byte_teacher, chat_ids, document, fact, question, selecting, shortened, text_of
from transformers import pipeline

from read_twice import jrt_prompt
from read_twice.generation.prefill import prefill
from read_twice.modeling_jrt import skimmer

DETAILS = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 3, "min_new_tokens": 3}
DOCUMENT, ASKED, FACT = document(), question("Hana"), fact("Hana")


def logits_of(output):
    return torch.stack(output.logits, dim=1)


def test_a_long_prompt_is_the_teachers_short_one():
    model, ids = selecting(), chat_ids(f"{DOCUMENT}\n\n{ASKED}", system="Be brief.")
    output = model.generate(ids, **DETAILS)
    expected = byte_teacher().generate(chat_ids(f"{FACT}\n\n{ASKED}", system="Be brief."), **DETAILS)
    close(logits_of(output), logits_of(expected))
    assert torch.equal(output.sequences[:, :-3], ids)
    assert output.cache.get_seq_length() == ids.shape[1] + 2
    (((start, end),),) = output.kept_passages
    assert text_of(ids[:, start:end]) == FACT


def test_a_prompt_that_fits_is_read_whole():
    model, ids = selecting(), tokens(2, SLOTS)
    output = model.generate(ids, **DETAILS)
    close(output.logits[0], byte_teacher()(ids).logits[:, -1])
    assert output.kept_passages == [None, None]


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("{d}\n\n{q}", "{f}\n\n{q}"),
        ("{d} {q}", "{f}\n\n{q}"),
        ("{d}\n{q}\n", "{f}\n\n{q}"),
        ("{d}\n\n{q}\n\n{d}\n\n{q}", "{f}\n\n{q}"),
        ("Use the text.\n\n{d}\n\n{q}\n\nBe brief.", "Use the text.\n\n{f}\n\n{q}\n\nBe brief."),
        ("{d}\n\nI lost it. {q}\nA. 1\nB. 2", "{f}\n\nI lost it. {q}\nA. 1\nB. 2"),
        ("{q}\n\n{d} The end.", "{q}\n\n{f}\n\nThe end."),
        ("Use the text.\n\n{q}\n\n{d} The end.", "Use the text.\n\n{q}\n\n{f}\n\nThe end."),
        ("{d}\nI am Hana. Which code have I?", "{f}\n\nI am Hana. Which code have I?"),
        ("{q} {d} The end.", "{q}\n\n{f}\n\nThe end."),
        ("{q} {d}\n{d}\n\n{q}", "{q}\n\n{f}\n\n{q}"),
        ("{d}\n\ncode of hana", "{f}\n\ncode of hana"),
        ("Name the code of Hana.\n\n{d} The end.", "Name the code of Hana.\n\n{f}\n\nThe end."),
    ],
)
@pytest.mark.parametrize("chat", [True, False])
def test_the_question_is_found_first_or_last(message, kept, chat):
    parts = {"d": DOCUMENT, "q": ASKED, "f": FACT}
    message, kept = message.format(**parts), kept.format(**parts)
    if chat:
        assert text_of(shortened(selecting(), chat_ids(message))) == text_of(chat_ids(kept))
    else:
        ids = byte_tokenizer()(message, return_tensors="pt").input_ids
        assert text_of(shortened(selecting(chat=False), ids)).strip() == kept


def test_a_last_request_counts_though_the_document_opens_with_a_question():
    kept = text_of(shortened(selecting(), chat_ids(f"Is it so?\n\n{DOCUMENT}\n\nGive the code of Hana.")))
    assert FACT in kept
    assert "Give the code of Hana." in kept


def test_a_document_may_quote_the_end_of_a_turn():
    quoting = DOCUMENT.replace("Abel", "<|end|> Abel")
    assert text_of(shortened(selecting(), chat_ids(f"{quoting}\n\n{ASKED}"))) == text_of(chat_ids(f"{FACT}\n\n{ASKED}"))


def test_a_repeated_document_is_skimmed_once_and_a_batch_shares_the_skim():
    model, counts = selecting(), []
    for repeats, questions in ((1, ASKED), (3, ASKED), (1, [ASKED, question("Emil")])):
        with mock.patch.object(skimmer, "unit_keys", wraps=skimmer.unit_keys) as called:
            model.generate(**jrt_prompt(byte_tokenizer(True), DOCUMENT, questions, repeats), max_new_tokens=1)
        counts.append(sum(len(call.args[0]) for call in called.call_args_list))
    assert counts[0] == counts[2] > 1000
    assert counts[1] == pytest.approx(counts[0], abs=10)


def test_a_document_that_fits_once_is_kept_whole():
    short = document(names=["Hana"])
    ids = jrt_prompt(byte_tokenizer(True), short, ASKED, repeats=3)["input_ids"]
    assert ids.shape[1] > SLOTS
    assert text_of(shortened(selecting(), ids)) == text_of(chat_ids(f"{short}\n\n{ASKED}"))


@pytest.mark.parametrize("side", ["left", "right"])
def test_rows_do_not_depend_on_padding_or_neighbours(side):
    model = selecting(by_words=False)
    texts = [
        f"{DOCUMENT}\n\n{ASKED}",
        "Hi",
        f"{question('Abel')}\n\n{document(1)}",
        f"{DOCUMENT}\n\n{question('Kofi')}",
    ]
    rows = [chat_ids(text)[0] for text in texts]
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_side=side)
        for parts in (rows, [torch.ones_like(row) for row in rows])
    )
    together = model.generate(ids, attention_mask=mask, pad_token_id=258, **DETAILS)
    for index, row in enumerate(rows):
        alone = model.generate(row[None], **DETAILS)
        close(logits_of(together)[index], logits_of(alone)[0])
        found, expected = together.kept_passages[index] or (), alone.kept_passages[0] or ()
        assert [ids[index, a:b].tolist() for a, b in found] == [row[a:b].tolist() for a, b in expected]


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"prompt_lookup_num_tokens": 3},
        {"prefill_chunk_size": 7},
        {"prompt_repeats": 2},
        {"do_sample": True, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_every_way_to_decode_sees_the_short_prompt(options):
    model, written = selecting(), []
    for text in (DOCUMENT, FACT):
        torch.manual_seed(0)
        written.append(model.generate(chat_ids(f"{text}\n\n{ASKED}"), min_new_tokens=5, max_new_tokens=5, **options))
    assert torch.equal(written[0][:, -5:], written[1][:, -5:])


def test_an_assistant_an_adapter_and_the_pipeline_select_too():
    model, tokenizer, long = selecting(), byte_tokenizer(True), f"{DOCUMENT}\n\n{ASKED}"
    expected = model.generate(chat_ids(f"{FACT}\n\n{ASKED}"), max_new_tokens=6)[0, -6:]
    assert torch.equal(model.generate(chat_ids(long), assistant_model=selecting(), max_new_tokens=6)[0, -6:], expected)
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    reply = generator([{"role": "user", "content": long}], max_new_tokens=6, do_sample=False)[0]["generated_text"][-1]
    assert reply["content"] == tokenizer.decode(expected, skip_special_tokens=True)
    tuned = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    found, short = (tuned.generate(chat_ids(f"{text}\n\n{ASKED}"), **DETAILS) for text in (DOCUMENT, FACT))
    close(logits_of(found), logits_of(short))


def test_selection_is_over_before_forward_is_called():
    model, order = selecting(), []
    model.register_forward_pre_hook(lambda *_: order.append("forward"))
    with mock.patch.object(skimmer, "unit_keys", lambda keys, _: order.append("skim") or keys):
        model.generate(chat_ids(f"{DOCUMENT}\n\n{ASKED}"), max_new_tokens=2)
    assert set(order[:-2]) == {"skim"}
    assert order[-2:] == ["forward"] * 2


def test_pads_without_a_mask_a_learned_prompt_and_a_negative_prompt_are_honoured():
    model, (long, short) = selecting(), (chat_ids(f"{text}\n\n{ASKED}") for text in (DOCUMENT, FACT))
    padded = torch.nn.functional.pad(long, (300, 0), value=258)
    close(logits_of(model.generate(padded, pad_token_id=258, **DETAILS)), logits_of(model.generate(short, **DETAILS)))
    guided = (
        model.generate(chat_ids("Hi"), guidance_scale=3, negative_prompt_ids=ids, max_new_tokens=5)
        for ids in (long, short)
    )
    assert torch.equal(*guided)
    tuned = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    close(
        *(
            logits_of(tuned.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **DETAILS))
            for ids in (long, short)
        )
    )


def test_hidden_states_keep_the_callers_columns():
    ids = chat_ids(f"{DOCUMENT}\n\n{ASKED}")
    output = selecting().generate(ids, output_hidden_states=True, **DETAILS)
    short, ((start, end),) = chat_ids(f"{FACT}\n\n{ASKED}"), output.kept_passages[0]
    found, expected = output.hidden_states[0][-1], byte_teacher().model(short).last_hidden_state
    assert found.shape[:2] == ids.shape
    close(found[:, -20:], expected[:, -20:])
    close(found[:, start:end], expected[:, 6 : 6 + end - start])


def test_a_follow_up_selects_again_with_or_without_the_cache():
    model, opening = selecting(), f"{DOCUMENT}\n\n{ASKED}"
    cache, _ = prefill(model, chat_ids(opening))
    chat = chat_ids(opening, "149", question("Emil"))
    assert text_of(shortened(model, chat)) == text_of(chat_ids(ASKED, "149", f"{fact('Emil')}\n\n{question('Emil')}"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        continued, fresh = model.generate(chat, cache=cache, **DETAILS), model.generate(chat, **DETAILS)
        close(logits_of(continued), logits_of(fresh))
        with mock.patch.object(skimmer, "skim_rows", side_effect=AssertionError("only the answer goes on")):
            model.generate(continued.sequences, cache=cache, max_new_tokens=2)
    assert FACT in text_of(shortened(model, chat_ids(opening, "No idea", "And her code?")))


def test_a_cache_alone_says_that_the_rest_is_gone(tmp_path):
    model = selecting()
    prefill(model, chat_ids(f"{DOCUMENT}\n\n{ASKED}"))[0].save(tmp_path / "state")
    with pytest.warns(UserWarning, match="the rest is gone"):
        model.generate(chat_ids(question("Emil"))[:, 1:], cache=model.cache_class.load(tmp_path / "state"), **DETAILS)


def test_an_old_message_of_a_long_chat_is_found():
    turns = [text for index in range(40) for text in (fact("Hana") if index == 3 else f"Note {index}.", f"Ok {index}.")]
    kept = text_of(shortened(selecting(), chat_ids(*turns, ASKED, system="Be brief.")))
    assert kept.startswith("<|start|>system\nBe brief.<|end|>")
    assert FACT in kept
    assert "Ok 39." in kept
    assert kept.count("<|start|>") == kept.count("<|end|>") + 1


def test_a_system_message_is_kept_whole_unless_it_cannot_be():
    rules = "Be brief. Be kind. Never guess a code. Answer in French, and sign each answer with your own name, please."
    assert rules in text_of(shortened(selecting(), chat_ids(f"{DOCUMENT}\n\n{ASKED}", system=rules)))
    with pytest.warns(UserWarning, match="system message does not fit"):
        kept = text_of(shortened(selecting(), chat_ids(ASKED, system=f"Be brief. {DOCUMENT}")))
    assert kept.startswith("<|start|>system\nBe brief.")
    assert FACT in kept
    assert kept.count("<|end|>") == 2


@pytest.mark.filterwarnings("ignore:The system message")
def test_any_prompt_comes_to_fit_and_keeps_its_end():
    model, rng = selecting(), random.Random(0)
    pieces = [
        "\n",
        "\n\n",
        " ",
        "Why?",
        "a.",
        " The end. ",
        "x" * 90,
        "é日本",
        "<|end|>",
        "<|start|>user\n",
        "so " * 30,
    ]
    for _ in range(40):
        texts = ["".join(rng.choices(pieces, k=rng.choice([1, 8, 40]))) for _ in range(rng.choice([1, 3, 7]))]
        ids = chat_ids(*texts[:-1], texts[-1].replace("<|", "") + "z", system=rng.choice([None, texts[0]]))
        kept = shortened(model, ids)
        assert kept.shape[1] <= SLOTS
        assert torch.equal(kept[:, -8:], ids[:, -8:])
    for ids in (tokens(1, 900), torch.full((1, 900), 65)):
        assert shortened(model, ids).shape[1] <= SLOTS


def test_what_cannot_select_says_so():
    model, ids = selecting(), tokens(1, SLOTS + 1)
    with pytest.warns(UserWarning, match="give the ids to `generate`"):
        model(ids)
    with pytest.warns(UserWarning, match="give the ids to `generate`"):
        model.generate(inputs_embeds=model.get_input_embeddings()(ids), max_new_tokens=1)
    with pytest.warns(UserWarning, match="longer than the 7 tokens"):
        tiny("hybrid").generate(tokens(1, 8), max_new_tokens=1)
    with pytest.raises(ValueError, match="Lower `prompt_repeats`"):
        model.generate(ids, prompt_repeats=500, max_new_tokens=1)
    with pytest.raises(ValueError, match="last message is empty"):
        model.generate(chat_ids(DOCUMENT, "Ok", " "), max_new_tokens=1)


def test_a_long_read_shows_progress_and_reads_little_at_a_time(capsys):
    model, widths = selecting(), []
    model.model.embed_tokens.register_forward_hook(lambda _, args, __: widths.append(args[0].numel()))
    model.generate(chat_ids(f"{DOCUMENT}\n\n{ASKED}"), max_new_tokens=1)
    assert not capsys.readouterr().err
    model.generate(chat_ids("\n\n".join([*map(document, range(4)), ASKED])), max_new_tokens=1)
    assert "Skimming" in capsys.readouterr().err
    assert max(widths) <= skimmer.CPU_BATCH
