"""`convert --slots`: each teacher against transformers, the skim against its definition, and real templates."""

import pytest
import torch
from helpers import FIXTURES, byte_tokenizer, close, tiny_config, tokens
from selection_helpers import byte_teacher, chat_ids, document, few_probes, question, selecting
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from read_twice import JRTForCausalLM, Reader, jrt_prompt
from read_twice.cli.main import main
from read_twice.conversion.selection import heads
from read_twice.conversion.selection.probes import invent_probes
from read_twice.selection.corpus import Chunk
from read_twice.selection.vocabulary import prompt_format

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def converted(teacher, folder, *flags):
    teacher.save_pretrained(folder / "teacher")
    byte_tokenizer(chat=True).save_pretrained(folder / "teacher")
    with few_probes():
        return main(["convert", str(folder / "teacher"), str(folder / "model"), *flags])


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 10}),
        ("mistral", {"sliding_window": 100}),
        ("mistral", {"sliding_window": None, "head_dim": 8}),
    ],
    ids=str,
)
@torch.no_grad()
def test_while_the_prompt_fits_the_model_is_its_teacher(kind, overrides, tmp_path):
    teacher, ids = byte_teacher(kind, vocab_size=260, **overrides), tokens(2, 100)
    assert converted(teacher, tmp_path, "--slots", "100") == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert type(model) is JRTForCausalLM
    assert (model.config.slots, model.config.format_version) == (100, 2)
    close(model(ids).logits, teacher(ids).logits)
    options = {"max_new_tokens": 8, "do_sample": False}
    assert torch.equal(model.generate(ids[:1, :92], **options), teacher.generate(ids[:1, :92], **options))
    assert model.generate(chat_ids(f"{document()}\n\nWho?"), return_dict_in_generate=True, **options).kept_passages[0]


@pytest.mark.parametrize(("limit", "slots"), [(2048, 1024), (300, 300)])
def test_any_other_teacher_selects_by_default_in_its_own_dtype(limit, slots, tmp_path):
    assert converted(byte_teacher(max_position_embeddings=limit).bfloat16(), tmp_path) == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert (model.config.slots, model.dtype) == (slots, torch.bfloat16)
    assert Reader(model, byte_tokenizer(True), document()).ask(question("Hana"), max_new_tokens=2).sources


@pytest.mark.parametrize(
    ("overrides", "flags", "message"),
    [
        ({}, ["--slots", "63"], "at least 64"),
        ({}, ["--slots", "4096"], "at most 2,048 tokens"),
        ({"kind": "mistral", "sliding_window": 80}, ["--slots", "81"], "at most 80 tokens"),
        ({}, ["--slots", "128", "--preset", "compact"], "drop --slots"),
        ({}, ["--to", "mamba2"], "Only a GatedSSM"),
        ({"kind": "gemma"}, ["--slots", "128"], "architecture 'gemma'"),
    ],
)
def test_what_cannot_be_converted_is_named(overrides, flags, message, tmp_path, capsys):
    assert converted(byte_teacher(**overrides), tmp_path, *flags) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "model").exists()


def test_slots_are_refused_for_a_recurrent_model_and_outputs_are_checked_first(tmp_path, capsys):
    assert main(["convert", str(FIXTURES / "mamba2-tiny"), str(tmp_path / "out"), "--slots", "128"]) == 1
    assert "teachers are llama" in capsys.readouterr().err
    (tmp_path / "file").write_text("x")
    assert main(["convert", "anything", str(tmp_path / "file" / "out")]) == 1
    assert "cannot be written" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change", [{"slots": 200}, {"selection_heads": [[9, 0]]}, {"selection_heads": None}, {"prompt_format": {}}], ids=str
)
def test_impossible_fields_are_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        type(selecting().config)(**selecting().config.to_dict() | change)
    assert tiny_config("hybrid").format_version == 1


@torch.no_grad()
def test_a_skim_gives_the_mean_cosine_of_the_teachers_centred_heads():
    model, teacher, seen = selecting(by_words=False), byte_teacher(), {}
    skimmer, text, asked = model.model.skimmer, tokens(30).tolist(), tokens(7, seed=2).tolist()
    for index, layer in enumerate(teacher.model.layers):
        for name in "qk":
            note = lambda _, __, output, key=(name, index): seen.update({key: output[0].unflatten(1, (-1, 6))})  # noqa: E731
            getattr(layer.self_attn, f"{name}_proj").register_forward_hook(note)

    def recorded(ids):
        teacher(torch.tensor([skimmer.prompt_format.opening + ids]))
        return {key: heads[-len(ids) :] for key, heads in seen.items()}

    of_text, of_question, cosines = recorded(text), recorded(asked), []
    cos, sin = (
        part.mean(1, keepdim=True) for part in teacher.model.rotary_emb(torch.ones(1), torch.arange(16, 512)[None])
    )
    for place, (layer, head) in enumerate(skimmer.heads):
        k = of_text["k", layer][:, head // 2] - skimmer.key_mean[skimmer.groups.index((layer, head // 2))]
        q = (of_question["q", layer][:, head] - skimmer.query_mean[place])[None, None]
        cosines.append(F.normalize(k, dim=-1) @ F.normalize(apply_rotary_pos_emb(q, q, cos, sin)[0][0, 0], dim=-1).T)
    (scorer,) = model.model.selector().scorer.encoders
    (keys,) = scorer.encode([Chunk((tuple(text[:12]), tuple(text[12:])))])
    close(keys.float() @ scorer._vectors(asked).T, torch.stack(cosines).mean(0), 2e-3)


def test_the_head_that_matches_is_chosen_first_and_keys_stay_under_a_kilobyte():
    keys, queries = F.normalize(torch.randn(40, 6, 128), dim=-1), F.normalize(torch.randn(10, 12, 128), dim=-1)
    queries[:, 7] = keys[::4, 3]
    trial = heads._Trial(torch.arange(40) // 4, keys, queries, torch.eye(10), torch.arange(10))
    chosen = heads._greedily([trial], per_group=2, width=128)
    assert chosen[0] == 7
    assert len({head // 2 for head in chosen}) == 3


def test_invented_questions_point_at_their_sentences():
    text, probes = invent_probes(0, 96)
    (locker, *_) = (probe for probe in probes if "locker" in probe.question)
    assert "locker code" in text[locker.place - 30 : locker.place + 30]
    assert "{" not in text
    assert invent_probes(0, 96) == (text, probes) != invent_probes(1, 96)


EACH = "{% for m in messages %}", "{% endfor %}"
TEMPLATES = {
    "qwen": ("<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n", "<|start|>user", "<|end|>"),
    "llama3": ("<|start|>{{ m.role }}<|pad|>\n\n{{ m.content | trim }}<|end|>", "<|start|>user<|pad|>", "<|end|>"),
    "mistral": (
        "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} {{ m.content }}<|end|>{% endif %}",
        "[INST]",
        " [/INST]",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_marks_of_each_familys_template_are_found(name):
    tokenizer, (body, start, end) = byte_tokenizer(), TEMPLATES[name]
    tokenizer.chat_template = body.join(EACH)
    marks = prompt_format(tokenizer)
    assert [tokenizer.decode(ids) for ids in (marks.turn_start, marks.turn_end, marks.separator)] == [
        start,
        end,
        "\n\n",
    ]


@pytest.mark.slow
def test_smollm2_finds_a_fact_that_shares_no_word_with_its_question(tmp_path, monkeypatch):
    try:
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    except OSError:
        pytest.skip(f"{SMOLLM2} could not be downloaded")
    monkeypatch.setattr(heads, "DOCUMENTS", 1)
    assert main(["convert", SMOLLM2, str(tmp_path / "model"), "--slots", "256"]) == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype="float32")
    paragraphs = invent_probes(9, 1)[0].split("\n\n")[:8]
    paragraphs.insert(3, "Our physician, Marguerite Okafor, treats sick infants.")
    inputs = jrt_prompt(tokenizer, "\n\n".join(paragraphs), "Which doctor cares for ill babies?", repeats=1)
    ((*kept,),) = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True).kept_passages
    assert any("Okafor" in tokenizer.decode(inputs["input_ids"][0, start:end]) for start, end in kept)
