"""A model reads every token that it is given, or says that it cannot."""

import warnings
from functools import partial

import pytest
import torch
from helpers import ROOT, byte_tokenizer, close, text_model, tiny_teacher, tokens
from selection_helpers import SLOTS, byte_teacher, chat_ids, document, selecting
from transformers import AutoConfig, AutoModelForCausalLM, pipeline

from read_twice import Reader, convert
from read_twice.conversion.teacher import converted_model

GREEDY = {"max_new_tokens": 70, "min_new_tokens": 70, "do_sample": False}  # beyond one run of native steps
SUMMARISE = f"Summarise this:\n\n{document()}"


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
        ("mistral", {"sliding_window": 20}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 8, "tie_word_embeddings": True}),
    ],
)
@torch.no_grad()
def test_a_converted_model_is_its_teacher_beyond_its_slots(kind, fields, tmp_path):
    teacher = tiny_teacher(kind, **fields)
    teacher.save_pretrained(tmp_path / "teacher")
    with pytest.warns(UserWarning, match="without a tokenizer"):
        convert(tmp_path / "teacher", tmp_path / "converted", slots=64)
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "converted"), tokens(2, 300)
    close(model(ids).logits, teacher(ids).logits)
    close(model(ids, labels=ids).loss, teacher(ids, labels=ids).loss)
    mask = (torch.arange(300) >= torch.tensor([[0], [290]])).long()
    assert torch.equal(*(each.generate(ids, attention_mask=mask, **GREEDY) for each in (model, teacher)))


def test_a_pipeline_summarises_as_the_teacher_does():
    chat = [{"role": "user", "content": SUMMARISE}]
    assert len(chat_ids(SUMMARISE)[0]) > 3 * SLOTS
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ours, theirs = (
            pipeline("text-generation", model, tokenizer=byte_tokenizer(chat=True))(chat, **GREEDY)
            for model in (selecting(), byte_teacher())
        )
    assert ours == theirs


@torch.no_grad()
def test_two_continuations_of_one_cache_do_not_share_their_keys():
    model, ids = selecting(), tokens(1, 40)
    cache = model(ids[:, :30]).cache
    first, second = cache.copy(), cache.copy()
    model(ids[:, 30:35], cache=first)
    model(ids[:, :5], cache=second)
    close(model(ids[:, 35:], cache=first).logits, model(ids).logits[:, 35:])


@torch.no_grad()
def test_a_prompt_beyond_the_teachers_context_is_refused():
    model, ids = converted_model(tiny_teacher("llama", max_position_embeddings=300)), tokens(1, 301)
    for read in (
        model,
        partial(model.generate, **GREEDY),
        lambda ids: model(inputs_embeds=model.get_input_embeddings()(ids)),
    ):
        with pytest.raises(ValueError, match=r"301 tokens, and the model reads at most 300.*Reader"):
            read(ids)
    with pytest.warns(UserWarning, match="longer than the 300 tokens"):
        model.generate(ids[:, :298], **GREEDY)


@torch.no_grad()
def test_an_earlier_converted_checkpoint_refuses_what_it_would_have_cut():
    folder = ROOT / "tests" / "released" / "jrt-slots-v2"
    model, ids = AutoModelForCausalLM.from_pretrained(folder), chat_ids(SUMMARISE)
    for read in (model, partial(model.generate, **GREEDY), lambda ids: model.train()(ids, labels=ids)):
        with pytest.raises(ValueError, match=r"at most 384\. To read more, convert its teacher again"):
            read(ids)

    # The changelog's upgrade step for one that has no teacher any more.
    config = AutoConfig.from_pretrained(folder)
    config.update({"layer_types": ["full_attention"] * 3, "max_position_embeddings": 2048})
    upgraded = AutoModelForCausalLM.from_pretrained(folder, config=config)
    close(upgraded(ids).logits[:, :300], model.eval()(ids[:, :300]).logits)


@torch.no_grad()
def test_a_distilled_model_warns_beyond_its_windows_on_every_route():
    model, ids = text_model("hybrid"), tokens(1, 30)
    for read in (model, lambda ids: model.generate(ids, max_new_tokens=1)):
        with pytest.warns(UserWarning, match="longer than the 7 tokens"):
            read(ids)
    with pytest.warns(UserWarning, match="longer than the 7 tokens"):
        assert not Reader(model, byte_tokenizer(), "The owl is blue.").ask("Why?", max_new_tokens=1).found
