"""`generate` against a loop over plain, uncached forward passes."""

import pytest
import torch
from helpers import KINDS, VOCABULARY, byte_tokenizer, close, text_model, tiny, tokens
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, TextIteratorStreamer, pipeline

from read_twice.runtime.plan import STRATEGIES

DETAILS = {"return_dict_in_generate": True, "output_logits": True}


@torch.no_grad()
def slow(model, prompt, steps, prefix=None, pads=0, grow=False):
    """Greedy tokens and logits for one row."""
    ids, logits = torch.cat([torch.ones(pads, dtype=torch.long), prompt]), []
    prefix = len(ids) if prefix is None else prefix
    for _ in range(steps):
        official = (torch.arange(len(ids)) >= pads)[None] if pads else None
        output = model(
            ids[None], prefix_lengths=[len(ids) if grow else prefix], official_mask=official, use_cache=False
        )
        logits.append(output.logits[0, -1])
        ids = torch.cat([ids, logits[-1].argmax()[None]])
    return ids[-steps:], torch.stack(logits)


def check(output, row, expected):
    new, logits = expected
    assert output.sequences[row, -len(new) :].tolist() == new.tolist()
    close(torch.stack(output.logits, dim=1)[row], logits)


def padded(rows, side="left"):
    pad = torch.nn.utils.rnn.pad_sequence
    mask = pad([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
    return {"input_ids": pad(rows, batch_first=True, padding_side=side), "attention_mask": mask}


ROWS = [tokens(length, seed=length) for length in (17, 4, 9)]


def test_greedy(model, backend):
    check(model.generate(ROWS[0][None], max_new_tokens=3, **DETAILS), 0, slow(model, ROWS[0], 3))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prefill_chunk_size": 1},
        {"prefill_chunk_size": 5},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
    ids=str,
)
def test_padded_batches(model, side, options):
    inputs = padded(ROWS, side)
    output = model.generate(**inputs, max_new_tokens=5, **DETAILS, **options)
    assert torch.equal(output.sequences[:, :17], inputs["input_ids"])
    assert ("cache" in output) == options.get("use_cache", True)
    for index, row in enumerate(ROWS):
        check(output, index, slow(model, row, 5))


def test_chunks_start_after_the_prefix_and_are_the_default():
    model, widths = tiny("jrt"), []
    model.model.embed_tokens.register_forward_hook(lambda _, args, __: widths.append(args[0].shape[1]))
    model.generate(tokens(1, 20), max_new_tokens=2, prefill_chunk_size=5)
    model.generate(tokens(1, 600), max_new_tokens=1)
    assert widths == [12, 5, 3, 1, 256, 256, 88]


def test_embeddings_as_the_prompt(model):
    embeddings = model.get_input_embeddings()(ROWS[1][None])
    output = model.generate(inputs_embeds=embeddings, max_new_tokens=4, prompt_repeats=2, **DETAILS)
    check(output, 0, slow(model, ROWS[1].repeat(2), 4))


def test_a_named_prefix_is_kept():
    model = tiny("jrt")
    output = model.generate(**padded(ROWS), prefix_lengths=torch.tensor([3, 4, 0]), max_new_tokens=3, **DETAILS)
    for index, prefix in enumerate([3, 4, 0]):
        check(output, index, slow(model, ROWS[index], 3, prefix))


def log_likelihood(model, prompt, new):
    logits = model(torch.cat([prompt, new])[None], prefix_lengths=[len(prompt)]).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1).gather(1, new[:, None]).sum()


def test_beam_scores_are_true_likelihoods(model):
    options = {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.0, "output_scores": True}
    output = model.generate(**padded(ROWS), max_new_tokens=5, return_dict_in_generate=True, **options)
    expected = [log_likelihood(model, ROWS[i // 2], row[-5:]) for i, row in enumerate(output.sequences)]
    close(output.sequences_scores, torch.stack(expected))


@pytest.mark.parametrize("cached", [0, 6, 9])
def test_several_samples_from_one_prompt(model, cached):
    prompt = ROWS[2]
    cache = model(prompt[None, :cached], prefix_lengths=[cached]).cache if cached else None
    output = model.generate(
        prompt[None], cache=cache, do_sample=True, num_return_sequences=3, max_new_tokens=4, **DETAILS
    )
    assert len({tuple(row) for row in output.sequences.tolist()}) > 1
    expected = model(output.sequences, prefix_lengths=[cached or 9] * 3).logits[:, 8:-1]
    close(torch.stack(output.logits, dim=1), expected)


@pytest.mark.parametrize(
    ("name", "form"), [("cache", "history"), ("past_key_values", "history"), ("cache", "alone"), ("cache", "long mask")]
)
@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 2}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_a_second_turn(model, name, form, options):
    first = model.generate(ROWS[1][None], max_new_tokens=3, return_dict_in_generate=True)
    history = torch.cat([first.sequences, ROWS[2][None].repeat(1, 2)], dim=1)
    inputs = {"input_ids": history if form == "history" else history[:, 6:]}
    if form == "long mask":
        inputs["attention_mask"] = torch.ones_like(history)
    second = model.generate(**inputs, **{name: first.cache}, max_new_tokens=5, **DETAILS, **options)
    check(second, 0, slow(model, history[0], 5, prefix=4))
    assert second.cache.get_seq_length() == history.shape[1] + 4


@pytest.mark.parametrize("repad", [False, True])
def test_a_batched_second_turn_after_one_row_stopped_early(model, repad):
    answers = [slow(model, row, 6)[0] for row in ROWS]
    end = int(answers[1][1])
    answers = [answer[: answer.tolist().index(end) + 1] if end in answer else answer for answer in answers]
    first = model.generate(**padded(ROWS), max_new_tokens=6, eos_token_id=end, pad_token_id=0, **DETAILS)
    replies = [tokens(length, seed=7) for length in (2, 6, 1)]
    chats = [torch.cat(parts) for parts in zip(ROWS, answers, replies, strict=True)]
    parts = [padded(ROWS), padded(answers, "right"), padded(replies)]
    inputs = padded(chats) if repad else {key: torch.cat([part[key] for part in parts], dim=1) for key in parts[0]}
    second = model.generate(**inputs, cache=first.cache, max_new_tokens=3, **DETAILS)
    for index, chat in enumerate(chats):
        check(second, index, slow(model, chat, 3, prefix=len(ROWS[index])))


def test_a_loaded_state_answers_a_batch_of_questions(model, tmp_path):
    model(ROWS[1][None], prefix_lengths=[4]).cache.save(tmp_path / "state")
    questions = [tokens(9, seed=5), tokens(2, seed=6)]
    cache = model.cache_class.load(tmp_path / "state")
    output = model.generate(**padded(questions), cache=cache, max_new_tokens=3, **DETAILS)
    for index, question in enumerate(questions):
        check(output, index, slow(model, torch.cat([ROWS[1], question]), 3, prefix=4))


def test_an_edited_history_is_refused_and_the_cache_survives(model):
    history = tokens(1, 30)
    cache = model(history[:, :25], prefix_lengths=[25]).cache
    edited = history.clone()
    edited[0, 20] += 1
    for wrong in (edited, history[:, :20]):
        with pytest.raises(ValueError, match="cannot forget"):
            model.generate(wrong, cache=cache, max_new_tokens=1)
    check(model.generate(history, cache=cache, max_new_tokens=2, **DETAILS), 0, slow(model, history[0], 2, prefix=25))


def llama():
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2,
        eos_token_id=None,
    )  # fmt: skip
    return LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("helper", ["lookup", "itself", "noisy", "llama"])
@pytest.mark.parametrize("kind", KINDS)
def test_drafts_leave_greedy_output_unchanged(kind, helper):
    model, assistant = tiny(kind), llama() if helper == "llama" else tiny(kind)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
    if helper == "noisy":
        with torch.no_grad():
            assistant.lm_head.weight += 0.1 * torch.randn_like(assistant.lm_head.weight)
    options = {"prompt_lookup_num_tokens": 4} if helper == "lookup" else {"assistant_model": assistant}
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    output = model.generate(ROWS[1].repeat(1, 2), max_new_tokens=25, **DETAILS, **options)
    assert len(calls) < 25 or helper in ("lookup", "llama")
    check(output, 0, slow(model, ROWS[1].repeat(2), 25))
    assert output.cache.get_seq_length() == 32
    assert not output.cache.is_croppable


def test_drafting_for_a_transformer(model):
    main, prompt = llama(), ROWS[2][None]
    assert torch.equal(
        main.generate(prompt, assistant_model=model, max_new_tokens=12), main.generate(prompt, max_new_tokens=12)
    )


@pytest.mark.parametrize("repeats", [2, 3])
def test_prompt_repeats(model, repeats):
    output = model.generate(**padded(ROWS), prompt_repeats=repeats, max_length=21, **DETAILS)
    assert output.sequences.shape == (3, 21)
    assert output.cache.get_seq_length() == 20
    for index, row in enumerate(ROWS):
        check(output, index, slow(model, row.repeat(repeats), 4))


@pytest.mark.parametrize(("strategy", "repeats"), [(None, 1), ("read_twice", 2), ("none", 1)])
def test_left_padding_is_row_by_row_and_comes_after_repeating(strategy, repeats):
    model = tiny("jrt")
    model.generation_config.prefix_strategy = "left_pad"
    output = model.generate(**padded(ROWS), prefix_strategy=strategy, max_new_tokens=4, **DETAILS)
    for index, row in enumerate(ROWS):
        pads = 0 if strategy == "none" else max(0, 12 - repeats * len(row))
        check(output, index, slow(model, row.repeat(repeats), 4, pads=pads))


def test_a_second_turn_is_neither_padded_nor_repeated():
    model, options = tiny("jrt"), {"prefix_strategy": "left_pad", "prompt_repeats": 2, "max_new_tokens": 3, **DETAILS}
    first = model.generate(ROWS[1][None], prompt_lookup_num_tokens=2, **options)
    history = torch.cat([first.sequences[0], ROWS[2]])
    second = model.generate(history[None], cache=first.cache, **options)
    check(second, 0, slow(model, torch.cat([ROWS[1], history]), 3, prefix=12, pads=4))


@pytest.mark.parametrize("encoder_length", [12, None])
@pytest.mark.parametrize("repeats", [1, 2])
def test_iterative_encoding(encoder_length, repeats):
    model = tiny("jrt", encoder_length=encoder_length)
    options = {"prefix_strategy": "iterative", "prompt_repeats": repeats, "eos_token_id": 63, "pad_token_id": 0}
    output = model.generate(**padded(ROWS[1:]), max_new_tokens=11, **options, **DETAILS)
    for index, row in enumerate(ROWS[1:]):
        new, logits = slow(model, row.repeat(repeats), 11, grow=True)
        count = new.tolist().index(63) + 1 if 63 in new else 11
        close(torch.stack(output.logits, dim=1)[index, :count], logits[:count])


def test_options_live_in_the_generation_config(tmp_path):
    model = tiny("jrt")
    expected = model.generate(ROWS[1][None], prompt_repeats=2, prefix_strategy="left_pad", max_new_tokens=6)
    config = GenerationConfig(prompt_repeats=2, prefix_strategy="left_pad", max_new_tokens=6)
    assert torch.equal(model.generate(ROWS[1][None], config), expected)
    model.generation_config.prompt_repeats, model.generation_config.prefix_strategy = 2, "left_pad"
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert (loaded.generation_config.prompt_repeats, loaded.generation_config.prefix_strategy) == (2, "left_pad")
    assert torch.equal(loaded.generate(ROWS[1][None], max_new_tokens=6), expected)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("jrt", {"prompt_repeats": 0}, "`prompt_repeats` must be"),
        ("jrt", {"prefix_strategy": "twice"}, "must be one of"),
        ("ssm", {"prefix_strategy": "left_pad"}, "needs a JRT model"),
        ("jrt", {"prefix_strategy": "iterative", "prompt_lookup_num_tokens": 2}, "neither drafts"),
        ("jrt", {"attention_mask": torch.zeros(1, 4)}, "all padding"),
        ("jrt", {"attention_mask": torch.ones(1, 9)}, "has 9 columns"),
        ("jrt", {"prefix_lengths": [5]}, "within the prompts"),
    ],
)
def test_bad_options_are_named(kind, options, message):
    with pytest.raises(ValueError, match=message):
        tiny(kind).generate(ROWS[1][None], max_new_tokens=2, **options)


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_k": 0, "temperature": 9.0}, {"num_beams": 2}], ids=str
)
@pytest.mark.parametrize("kind", KINDS)
def test_padding_ids_are_never_generated(kind, options):
    assert tiny(kind, unpadded_vocab_size=9).generate(ROWS[1][None], max_new_tokens=30, **options)[0, 4:].max() < 9


def test_added_tokens_can_be_generated():
    model = tiny("jrt", unpadded_vocab_size=9, mask_token_id=20)
    model.resize_token_embeddings(40, pad_to_multiple_of=64)
    assert model.config.mask_token_id is None
    assert 9 <= model.generate(ROWS[1][None], max_new_tokens=30)[0, 4:].max() < 40


def test_hidden_states_line_up_with_the_callers_prompt(model):
    options = {"output_hidden_states": True, "prefill_chunk_size": 3, "prompt_repeats": 2, **DETAILS}
    first, second = model.generate(ROWS[2][None], max_new_tokens=2, **options).hidden_states
    expected = model(ROWS[2].repeat(1, 2), prefix_lengths=[18], output_hidden_states=True).hidden_states
    close(torch.stack(first), torch.stack(expected)[:, :, 9:])
    assert second[0].shape == (1, 1, 24)


@pytest.mark.parametrize("kind", KINDS)
def test_streamers_stop_strings_and_the_pipeline(kind):
    model, tokenizer = text_model(kind), byte_tokenizer()
    ascii_only = [i for i in range(259) if not tokenizer.decode([i]).isalnum() or not tokenizer.decode([i]).isascii()]
    options = {"max_new_tokens": 12, "do_sample": False, "prompt_repeats": 2, "suppress_tokens": ascii_only}
    inputs, streamer = tokenizer("Hello", return_tensors="pt"), TextIteratorStreamer(tokenizer)
    text = tokenizer.decode(model.generate(**inputs, streamer=streamer, **options)[0])
    assert "".join(streamer) == text
    assert text.startswith("Hello")
    assert len(text) == 17
    stop = text[9:11]
    stopped = tokenizer.decode(model.generate(**inputs, stop_strings=[stop], tokenizer=tokenizer, **options)[0])
    assert stopped == text[: text.index(stop, 4) + 2]
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    assert generator(["Hello", "A longer one"], batch_size=2, **options)[0][0]["generated_text"] == text


@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {"prompt_repeats": 2}) for kind in KINDS), *(("jrt", {"prefix_strategy": way}) for way in STRATEGIES)],
    ids=str,
)
def test_guidance_reads_the_negative_prompt_as_a_prompt(kind, options):
    model, prompt, negative = tiny(kind), tokens(1, 5), tokens(1, 4, seed=2)
    options = options | {"max_new_tokens": 3, "return_dict_in_generate": True, "output_scores": True}
    # With a scale of 0, only the negative prompt counts.
    guided = model.generate(prompt, guidance_scale=0.0, negative_prompt_ids=negative, **options).scores
    close(torch.cat(guided), torch.cat(model.generate(negative, **options).scores).log_softmax(-1))
