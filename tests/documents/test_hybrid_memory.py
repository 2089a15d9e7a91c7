"""`Reader` with transformers' hybrids. The oracle is the stock model, reading each whole prompt afresh."""

import functools
from dataclasses import replace

import pytest
import torch
from helpers import CHAT_TEMPLATE, byte_tokenizer, close, text_model
from hybrid_models import FAMILIES, LOADED_FAMILIES, text_hybrid
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from selection_helpers import chat_ids
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from read_twice import Reader, jrt_prompt, scale_decay, use_fast_kernels
from read_twice.documents import answers
from read_twice.support.tensor_files import read_metadata, write_tensors

TOKENIZER, SHORT = byte_tokenizer(chat=True), {"max_new_tokens": 2, "min_new_tokens": 2}
TEXTS, GRANITE = ["The owl is grey.", "Elms grow."], "granitemoehybrid"
WHOLE = "\n\n".join(TEXTS)


def logits_of(run):
    """Those of each token that `run` generates, [rows, tokens, vocabulary]."""
    seen = []
    run(logits_processor=[lambda ids, scores: seen.append(scores.nan_to_num(neginf=0)) or scores], **SHORT)
    return torch.stack(seen, 1)


def fresh(model, ids):
    return logits_of(functools.partial(model.generate, ids, attention_mask=torch.ones_like(ids), eos_token_id=257))


def asked(reader, questions, **options):
    return logits_of(functools.partial(reader.ask, questions, **options))


@pytest.mark.parametrize("family", FAMILIES)
def test_documents_batches_history_and_files_give_the_logits_of_a_fresh_prompt(family, tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "CPU_PIECE", 24)
    model, questions = text_hybrid(family), ["Hm?", "What is grey?"]
    Reader(model, TOKENIZER, TEXTS[0], system="Hi").save(tmp_path / "state")
    model.save_pretrained(tmp_path / "model")
    reader = Reader.load(tmp_path / "state", type(model).from_pretrained(tmp_path / "model"), TOKENIZER, TEXTS[0])
    size = reader.nbytes
    assert (reader.read(TEXTS[1]).nbytes > size) == (family != "mamba2")

    prompts = [jrt_prompt(TOKENIZER, WHOLE, question, 1, system="Hi").input_ids for question in questions]
    expected = torch.cat([fresh(model, ids) for ids in prompts])
    close(asked(reader, questions), expected)
    first = replace(reader.ask("Hm?", max_new_tokens=1), text="Owls")
    chat = chat_ids(f"{WHOLE}\n\nHm?", "Owls", "Why?", system="Hi")
    close(asked(reader, "Why?", history=[first]), fresh(model, chat))

    if family not in LOADED_FAMILIES:
        return
    ours = use_fast_kernels(model)
    for reader in (Reader.load(tmp_path / "state", ours, TOKENIZER), Reader(ours, TOKENIZER, TEXTS[0], system="Hi")):
        reader.read(TEXTS[1]).save(tmp_path / "ours", overwrite=True)
        close(asked(Reader.load(tmp_path / "ours", ours, TOKENIZER), questions), expected)


def test_ours_continues_only_what_transformers_class_read_with_the_same_model(tmp_path):
    def adapted(model):
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(target_modules=["in_proj"], init_lora_weights=False))

    path, stock = tmp_path / "state", adapted(text_hybrid(GRANITE))
    (reader := Reader(stock, TOKENIZER, TEXTS)).save(path)
    ours = adapted(use_fast_kernels(text_hybrid(GRANITE)))
    close(asked(Reader.load(path, ours, TOKENIZER), "Hm?"), asked(reader, "Hm?"))
    others = {}, {"attention_multiplier": 0.4}, {"seed": 1}
    for index, model in enumerate(use_fast_kernels(text_hybrid(GRANITE, **fields)) for fields in others):
        with pytest.raises(ValueError, match="another model"):
            Reader.load(path, adapted(model) if index else model, TOKENIZER)


def test_a_kept_state_gives_a_cache_that_knows_its_length():
    model = text_hybrid(GRANITE)
    state = Reader(model, TOKENIZER, TEXTS)._memory.state
    assert state.new_cache(model.config).get_seq_length() == state.length > 20


def joining_tokenizer(kind):
    """One that joins a full stop to the newline after it, or one that puts a space before every text."""
    vocabulary = {letter: index for index, letter in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), ".Ċ"])}
    backend = Tokenizer(models.BPE(vocabulary, [(".", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "spacing", use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|start|>"])
    template = CHAT_TEMPLATE if kind == "joining" else None
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=template)


@pytest.mark.parametrize("kind", ["joining", "spacing"])
def test_the_tokens_are_those_of_the_whole_prompt(kind):
    model, tokenizer, texts = text_hybrid(GRANITE), joining_tokenizer(kind), ["An owl. " * 40, "A.", "Elms grow."]
    texts[2] += " <|end|> So." * (kind == "joining")  # which stays text
    whole = "\n\n".join(text.strip() for text in texts)
    expected = fresh(model, jrt_prompt(tokenizer, whole, "Hm?", 1, cue="It is").input_ids)
    for each in (model, use_fast_kernels(model)):
        close(asked(Reader(each, tokenizer, texts), "Hm?", cue="It is"), expected)


def test_repeats_beams_and_half_precision(tmp_path):
    model, questions = text_hybrid("falcon_h1"), ["Hm?", "What is grey?"]
    reader, prompt = Reader(model, TOKENIZER, TEXTS), functools.partial(jrt_prompt, TOKENIZER, WHOLE)
    close(asked(reader, "Hm?", repeats=2), fresh(model, prompt("Hm?").input_ids))
    beams = model.generate(**prompt(questions, 1), num_beams=3, **SHORT)[:, -2:]
    texts = [answer.text for answer in reader.ask(questions, num_beams=3, **SHORT)]
    assert texts == TOKENIZER.batch_decode(beams, skip_special_tokens=True)
    reader = Reader(model.bfloat16(), TOKENIZER, TEXTS)
    reader.save(tmp_path / "state")
    assert torch.equal(asked(Reader.load(tmp_path / "state", model, TOKENIZER), "Hm?"), asked(reader, "Hm?"))


def test_only_the_model_that_read_may_go_on(tmp_path):
    def adapted(model):
        lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["in_proj"], init_lora_weights=False)
        return get_peft_model(model, lora)

    path, model = tmp_path / "state", adapted(text_hybrid(GRANITE))
    reader = Reader(model, TOKENIZER, TEXTS)
    close(asked(reader, "Hm?"), fresh(model, jrt_prompt(TOKENIZER, WHOLE, "Hm?", 1).input_ids))
    with model.disable_adapter():
        for use in (lambda: reader.ask("Hm?"), lambda: reader.read("More.")):
            with pytest.raises(ValueError, match="another model"):
                use()
        Reader(model, TOKENIZER, TEXTS).save(path)
    Reader.load(path, text_hybrid(GRANITE, mamba_chunk_size=4, use_cache=False), TOKENIZER).ask("Hm?", **SHORT)
    scaled = text_hybrid(GRANITE)
    scale_decay(scaled, 0.5, layers=2, heads=3)
    others = {
        "decay scale": scaled,
        "fingerprint": model,
        "weights": text_hybrid(GRANITE, seed=1),
        "attention_multiplier was 0.3, not 0.4": text_hybrid(GRANITE, attention_multiplier=0.4),
        "a granitemoehybrid": text_hybrid("bamba"),
        "another model": text_model("ssm"),
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            Reader.load(path, other, TOKENIZER)


def test_a_wrong_file_is_named(tmp_path):
    model, path = text_hybrid(GRANITE), tmp_path / "state"
    Reader(model, TOKENIZER, "Grey.").save(path)
    tensors, metadata = load_file(path), read_metadata(path)
    write_tensors(tmp_path / "newer", tensors, metadata | {"version": "4"}, False)
    write_tensors(tmp_path / "longer", tensors, metadata | {"length": "99"}, False)
    (tmp_path / "flipped").write_bytes(path.read_bytes()[:-8] + bytes(8))
    Reader(text_model("ssm"), TOKENIZER, "Grey.").save(tmp_path / "ours")
    faults = {"newer": "Upgrade", "longer": "do not fit", "flipped": "checksum", "ours": "a gated_ssm"}
    for name, message in faults.items():
        with pytest.raises(ValueError, match=message):
            Reader.load(tmp_path / name, model, TOKENIZER)
    with pytest.raises(ValueError, match="another document"):
        Reader.load(path, model, TOKENIZER, "Blue.")
    with pytest.raises(ValueError, match="another tokenizer"):
        Reader.load(path, model, joining_tokenizer("joining"))


def test_what_cannot_work_is_refused_and_nothing_is_lost():
    model = text_hybrid(GRANITE, max_position_embeddings=64)
    reader = Reader(model, TOKENIZER, TEXTS[0])
    before, prompted = asked(reader, "Hm?"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    uses = {
        "reads at most 64. Read fewer": lambda: reader.read("x" * 64),
        "reads at most 64. Lower": lambda: reader.ask("x" * 64),
        "`use_cache` does not work": lambda: reader.ask("Hm?", use_cache=False),
        "`prompt_lookup_num_tokens` does not": lambda: reader.ask("Hm?", prompt_lookup_num_tokens=2),
        "learned prompt": lambda: Reader(get_peft_model(text_hybrid(GRANITE), prompted), TOKENIZER, "Grey."),
    }
    for message, use in uses.items():
        with pytest.raises(ValueError, match=message):
            use()
    assert torch.equal(asked(reader, "Hm?"), before)
