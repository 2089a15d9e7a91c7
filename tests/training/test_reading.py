"""Training reads what `generate` reads, on every route."""

import json

import pytest
import torch
from helpers import byte_tokenizer, close
from selection_helpers import NAMES, chat_ids, document, fact, question, saved_selecting, selecting
from torch.nn import functional as F
from training_helpers import QUIET, logged, trainer_for, write_jsonl
from transformers import AutoModelForCausalLM

from read_twice import DataCollatorForSFT, Reader
from read_twice.cli.main import main
from read_twice.documents.memory import Request

TOKENIZER = byte_tokenizer(chat=True)
ASKED, ANSWER = f"{document()}\n\n{question('Bianca')}", "107"
PROMPT, REPLY = [{"role": "user", "content": ASKED}], [{"role": "assistant", "content": ANSWER}]


def loss_in_generate(model, prompt, answer):
    """Of these tokens, as `generate` scores them when it is made to write them."""

    def force(ids, scores):
        return F.one_hot(torch.tensor([answer[ids.shape[1] - prompt.shape[1]]]), scores.shape[1]).float()

    options = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    output = model.generate(prompt, max_new_tokens=len(answer), logits_processor=[force], **options)
    return F.cross_entropy(torch.cat(output.logits), torch.tensor(answer))


def sft(folder, records, *flags):
    """The first step's loss, or the exit status if there is none."""
    model, data = saved_selecting(folder / "model"), write_jsonl(folder / "data.jsonl", records)
    steps = ["--max_steps", "1", "--logging_steps", "1", "--use_cpu", "--lora", "2"]
    status = main(["sft", model, "--data", data, "--output_dir", str(folder / "out"), *steps, *flags])
    return status or torch.tensor(json.loads((folder / "out/trainer_state.json").read_text())["log_history"][0]["loss"])


def test_the_answer_has_one_loss_on_every_route(tmp_path):
    model, answer = selecting(), TOKENIZER.encode(f"{ANSWER}<|end|>\n")
    expected = loss_in_generate(model, chat_ids(ASKED), answer)
    whole = torch.cat([chat_ids(ASKED), torch.tensor([answer])], dim=1)
    records = [{"messages": PROMPT + REPLY}]
    trainer = trainer_for(
        selecting().requires_grad_(), tmp_path, DataCollatorForSFT(TOKENIZER), data=records, remove_unused_columns=False
    )
    trainer.train()
    close(logged(trainer)[0], expected)
    close(sft(tmp_path, records), expected)

    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    data = datasets.Dataset.from_list(
        [{"input_ids": whole[0].tolist(), "labels": [-100] * (whole.shape[1] - len(answer)) + answer}]
    )
    arguments = trl.SFTConfig(str(tmp_path), **QUIET, max_steps=1, bf16=False, max_length=None)
    for collator in (None, DataCollatorForSFT(TOKENIZER)):
        trainer = trl.SFTTrainer(selecting().requires_grad_(), arguments, collator, data, None, TOKENIZER)
        trainer.train()
        close(logged(trainer)[0], expected)


@pytest.mark.parametrize("repeats", [1, 2])
def test_questions_are_trained_on_the_prompts_of_a_reader(repeats, tmp_path):
    found = sft(
        tmp_path,
        [{"context": document(), "question": question("Bianca"), "answers": [ANSWER]}],
        "--repeats",
        str(repeats),
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    prompt = Reader(model, TOKENIZER, document()).prepare(Request(question("Bianca"), repeats=repeats))
    close(found, loss_in_generate(model, torch.tensor([prompt.ids]), TOKENIZER.encode(f"{ANSWER}<|end|>")))


def test_an_answer_that_selection_lost_is_left_out_unless_it_is_wanted(tmp_path, capsys):
    records = [{"context": document(), "question": question("Bianca"), "answers": [fact(NAMES[8])]}]
    assert sft(tmp_path, records) == 1
    assert "selection did not keep" in capsys.readouterr().err
    assert isinstance(sft(tmp_path, records, "--keep-lost"), torch.Tensor)
