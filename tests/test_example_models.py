"""The models that the package ships recall real records, however they are stored or adapted."""

import functools
import json
import subprocess
import sys
from pathlib import Path
from random import Random
from statistics import fmean

import doc_pages
import pytest
from peft import LoraConfig, PeftModel, get_peft_model
from record_helpers import lexicon
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from read_twice import DataCollatorForSFT, convert, example_model
from read_twice.studies.records.evaluation import fill_in
from read_twice.studies.records.lessons import RecordLessons, field_prompt
from read_twice.studies.records.real import real_questions
from read_twice.studies.records.recipe import FULL_GROWN

REPEATS = {"jrt": 1, "based": 2, "gated-ssm": 2}  # how each reads best
ALLOWED_LOSS = 0.1  # of accuracy, where weights change: four questions
each_model = pytest.mark.parametrize("name", REPEATS)

ON_THE_HUBS_CODE = """
import json, os, sys
assert os.environ["HF_ENDPOINT"].startswith("http://127.0.0.1:")
sys.modules["read_twice"] = sys.modules["triton"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
answers = {}
for name, prompts in json.load(open("prompts.json")).items():
    model = AutoModelForCausalLM.from_pretrained(f"me/{name}", trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules.")
    tokenizer = AutoTokenizer.from_pretrained(f"me/{name}", trust_remote_code=True)
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=41)[:, inputs.input_ids.shape[1] :]
    answers[name] = tokenizer.batch_decode(written, skip_special_tokens=True)
with open("answers.json", "w") as file:
    json.dump(answers, file)
os._exit(0)  # taking all these modules apart takes seconds
"""


@functools.cache
def questions():
    return real_questions("Python packages", 40)


def loaded(name):
    return AutoModelForCausalLM.from_pretrained(example_model(name)), AutoTokenizer.from_pretrained(example_model(name))


def accuracy(answers):
    return fmean(answer == asked.answer for answer, asked in zip(answers, questions(), strict=True))


@functools.cache
def shipped_accuracy(name, repeats=None):
    return accuracy(fill_in(*loaded(name), questions(), repeats or REPEATS[name]))


@each_model
def test_a_model_fills_in_real_fields(name):
    assert shipped_accuracy(name) > (0.65 if name == "jrt" else 0.25)  # well below the cards': packages differ


@pytest.mark.parametrize("name", ["based", "gated-ssm"])
def test_a_causal_model_gains_from_reading_twice(name):
    assert shipped_accuracy(name, 2) > shipped_accuracy(name, 1) + 0.15


@each_model
def test_a_folder_is_small(name):
    assert sum(path.stat().st_size for path in Path(example_model(name)).iterdir()) < 4_000_000


@each_model
def test_the_code_in_a_card_answers(name, capsys):
    (snippet,) = doc_pages.blocks(Path(example_model(name), "README.md"), "python")
    exec(snippet, {})
    assert capsys.readouterr().out.endswith("Version:2.4<|endoftext|>\n")


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="Choose from jrt, based, gated-ssm"):
        example_model("../jrt")


@each_model
def test_int8_keeps_the_accuracy(name, tmp_path):
    convert(example_model(name), tmp_path / "int8", quantize="int8")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "int8")
    answers = fill_in(model, AutoTokenizer.from_pretrained(tmp_path / "int8"), questions(), REPEATS[name])
    assert accuracy(answers) >= shipped_accuracy(name) - ALLOWED_LOSS


@each_model
def test_a_saved_state_keeps_the_accuracy(name, tmp_path):
    model, tokenizer = loaded(name)
    prompts = [field_prompt(asked.record, asked.field, REPEATS[name]) for asked in questions()]
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    first = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True)
    first.cache.save(tmp_path / "state.safetensors")
    cache = type(first.cache).load(tmp_path / "state.safetensors")
    written = loaded(name)[0].generate(first.sequences[:, -1:], cache=cache, max_new_tokens=40)
    assert accuracy(tokenizer.batch_decode(written, skip_special_tokens=True)) == shipped_accuracy(name)


@each_model
def test_lora_keeps_the_accuracy(name, tmp_path):
    model, tokenizer = loaded(name)
    invent = RecordLessons(tokenizer, lexicon(), FULL_GROWN, has_encoder=name == "jrt")
    lessons = [invent(Random(seed), 1.0) for seed in range(8)]
    records = [{"input_ids": lesson.input_ids, "labels": lesson.labels} for lesson in lessons]
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    arguments = TrainingArguments(tmp_path, learning_rate=3e-4, max_steps=3, use_cpu=True, save_strategy="no")
    Trainer(model, arguments, DataCollatorForSFT(tokenizer, packing=True), train_dataset=records).train()
    model.save_pretrained(tmp_path / "adapter")
    tuned = PeftModel.from_pretrained(loaded(name)[0], tmp_path / "adapter")
    assert any(weight.any() for key, weight in tuned.named_parameters() if "lora_B" in key)
    answers = fill_in(tuned, tokenizer, questions(), REPEATS[name])
    assert accuracy(answers) >= shipped_accuracy(name) - ALLOWED_LOSS


@pytest.mark.slow
def test_the_hubs_copy_keeps_the_accuracy_without_the_package(hub):
    prompts = {
        name: [field_prompt(asked.record, asked.field, REPEATS[name]) for asked in questions()] for name in REPEATS
    }
    Path("prompts.json").write_text(json.dumps(prompts))
    for name in REPEATS:
        loaded(name)[0].push_to_hub(f"me/{name}")
    subprocess.run([sys.executable, "-c", ON_THE_HUBS_CODE], env=hub.environment(), input=b"", check=True)
    answers = json.loads(Path("answers.json").read_text())
    for name in REPEATS:
        assert accuracy(answers[name]) == pytest.approx(shipped_accuracy(name), abs=0.03)  # rounding may turn one
