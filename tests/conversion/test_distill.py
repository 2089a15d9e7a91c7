"""Distillation: its examples, each stage, the command, and the ready model."""

import random

import pytest
import torch
from distill_helpers import DOCUMENTS, distill_command, text_teacher
from helpers import byte_tokenizer, close, tokens
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from training_helpers import write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from read_twice import jrt_prompt
from read_twice.cli.main import main
from read_twice.conversion import branch_file
from read_twice.conversion.distill import examples as example_module
from read_twice.conversion.distill import transfer, tuning
from read_twice.conversion.distill.budget import ComputeBudget, Meter
from read_twice.conversion.distill.examples import Examples, hold_out
from read_twice.conversion.distill.probe import probe, rank_layers
from read_twice.conversion.distill.tuning import Context
from read_twice.conversion.teacher import Preset, build_hybrid, hybrid_config
from read_twice.studies import distillation

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def byte_sized_tokens(monkeypatch):
    monkeypatch.setattr(example_module, "CHARACTERS_A_TOKEN", 1.0)


def student_of(teacher, features=4):
    layers = Preset(8, features, 8, features).layers(teacher.config.num_hidden_layers, ())
    return build_hybrid(teacher, hybrid_config(teacher, layers, 64))


@pytest.mark.parametrize("chat", [True, False])
def test_recall_examples_quote_their_prompt_and_never_score_the_prefix(chat):
    tokenizer = byte_tokenizer(chat)
    examples = Examples([text.replace("fog", "<|end|>") for text in DOCUMENTS], tokenizer, 400)
    for seed in "abcdef":
        ids, prefix, labels = examples.recall(seed)
        assert (labels[: prefix + 1] == -100).all()
        assert labels[prefix + 1] == ids[prefix + 1]
        answers = tokenizer.decode(labels.masked_fill(labels < 0, 258)).split("<|pad|>")
        assert all(answer in tokenizer.decode(ids[:prefix]) for answer in answers)
        assert 257 not in labels
        assert torch.equal(ids, examples.recall(seed).input_ids)
        for is_recall in (True, False):
            for piece in examples.episode(seed, is_recall):
                assert piece["prefix"] <= len(piece["before"])
                assert ("targets" in piece) == is_recall
                if is_recall:
                    scored = piece["targets"] != -100
                    assert scored.any()
                    assert torch.equal(piece["targets"][scored], piece["ids"][1:][scored[:-1]])


def test_the_held_out_text_is_not_trained_on():
    kept, held_out = hold_out(DOCUMENTS)
    assert "".join(kept + held_out) == "".join(DOCUMENTS)
    assert len("".join(held_out)) == len("".join(DOCUMENTS)) // 20


def test_the_search_finds_the_only_layer_that_attends():
    teacher = text_teacher()
    for index in (0, 2):
        teacher.model.layers[index].self_attn.o_proj.weight.zero_()
    model, ids = student_of(teacher, 0), tokens(40)
    with torch.no_grad():
        close(probe(model, ids, lambda _, seen: seen.full), teacher.model(ids[None])[0][0])
        close(probe(model, ids, lambda _, seen: seen.windowed), model.model(ids[None])[0][0])
        labels = torch.cat([torch.tensor([-100]), teacher(ids[None]).logits[0, :-1].argmax(-1)])

    class Imitation:
        def recall(self, seed):
            return ids, 0, labels

    assert rank_layers(model, Imitation(), Meter(ComputeBudget(tokens=400), "search"), 0)[0] == 1


def test_the_fit_scores_the_layer_that_runs_and_lowers_its_error():
    model, examples = student_of(text_teacher(num_hidden_layers=1)), Examples(DOCUMENTS, byte_tokenizer(), 200)
    mixer, ids = model.model.layers[0].mixer, examples.text("unseen").input_ids[:90]

    @torch.no_grad()
    def error():
        sample = transfer._record(model, ids, {0: mixer}, random.Random(0))[0].cast(torch.float32)
        output = mixer(sample.x, model.model.lay_out(sample.x, None, None, None), None)[0][:, sample.places]
        full, windowed = (mixer.o_proj(part.flatten(2)) for part in (sample.full, sample.windowed))
        found = transfer.fit_losses(mixer, sample)[0]
        close(found, (output - full).square().sum() / (windowed - full).square().sum(), 2e-2)
        return found

    before = error()
    transfer.fit_branches(model, examples, Meter(ComputeBudget(tokens=12000), "fit"), 0)
    assert error() < 0.8 * before


def test_a_piece_has_the_outputs_of_one_pass_and_trains_the_encoder():
    model, ids = student_of(text_teacher(num_hidden_layers=1)).requires_grad_(True), tokens(50)
    parameters = list(model.model.layers[0].mixer.branch.parameters())
    _, context = Context.read(model, ids[:20], 17).extend(model, ids[20:35])
    found, expected = context.extend(model, ids[35:])[0], model.model(ids[None], prefix_lengths=[17])[0][0, 35:]
    close(found, expected)
    gradients = [torch.autograd.grad(hidden[:, 0].sum(), parameters) for hidden in (found, expected)]
    for own, whole in zip(*gradients, strict=True):  # with one layer, nothing is cut off
        assert whole.abs().max() > 0
        close(own, whole, 1e-3)


def test_the_text_loss_is_the_kl_to_the_teacher():
    teacher = text_teacher()
    model, pieces = student_of(teacher), Examples(DOCUMENTS, byte_tokenizer(), 40).episode("a", False)
    distiller = tuning.Distiller(model, teacher)
    for piece in [*pieces[:3], pieces[5]]:
        ids, start = torch.cat([piece["before"], piece["ids"]])[None], len(piece["before"])
        wanted, found = (
            logits[0, start:].log_softmax(-1)
            for logits in (teacher(ids).logits, model(ids, prefix_lengths=[piece["prefix"]]).logits)
        )
        close(distiller([piece])["loss"], (wanted.exp() * (wanted - found)).sum(-1).mean())


@pytest.fixture
def command(tmp_path):
    return distill_command(tmp_path)


def test_the_command_resumes_to_the_same_model_and_reports(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tuning, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(distillation, "ANSWER_TOKENS", 3)
    monkeypatch.setattr(distillation, "TIMED_TOKENS", 3)
    assert main(command("whole")) == 0
    report = (tmp_path / "whole" / "report" / "report.md").read_text()
    assert report in capsys.readouterr().out
    assert "| 150 | 3 | converted, read twice, encoder off |" in report
    assert "| 5 | 2 | control, read twice |" in report

    calls, forward = [], tuning.Distiller.forward

    def interrupted(self, pieces):
        calls.append(1)
        if len(calls) == 9:  # between episodes, where no stale context is lost
            raise KeyboardInterrupt
        return forward(self, pieces)

    monkeypatch.setattr(tuning.Distiller, "forward", interrupted)
    assert main(command("cut")) == 130
    assert not (tmp_path / "cut" / "config.json").exists()
    assert main(command("cut")) == 1
    assert "--resume" in capsys.readouterr().err
    assert main(command("cut", "--resume", "--seed", "3")) == 1
    assert "trainer_flags" in capsys.readouterr().err
    assert main(command("cut", "--resume_from_checkpoint", "x", "--resume")) == 1
    assert "instead" in capsys.readouterr().err
    assert main(command("cut", "--resume", "--logging_steps", "3")) == 0
    whole, cut = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "cut"))
    fitted = load_file(tmp_path / "whole" / "distillation" / "fitted.safetensors")
    assert all(torch.equal(whole[name], cut[name]) for name in whole)
    assert all(
        not torch.equal(whole[name], tensor.bfloat16().float()) for name, tensor in fitted.items() if "weight" in name
    )

    monkeypatch.setattr(
        "read_twice.conversion.convert.ready_branches", lambda _: tmp_path / "whole/distillation/branches.safetensors"
    )
    assert main(["convert", str(tmp_path / "teacher"), str(tmp_path / "joined"), "--preset", "faithful"]) == 0
    joined = AutoModelForCausalLM.from_pretrained(tmp_path / "joined")
    assert all(torch.equal(joined.state_dict()[name], tensor) for name, tensor in whole.items())
    text_teacher(seed=1).save_pretrained(tmp_path / "teacher")
    assert main(["convert", str(tmp_path / "teacher"), str(tmp_path / "refused"), "--preset", "faithful"]) == 1
    assert "another teacher" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("extra", "text", "message"),
    [
        (["--recall-layers", "3"], None, "between 0 and 2"),
        (["--length", "100"], None, "at least 256"),
        (["--max_steps", "5"], None, "--minutes or --tokens"),
        ([], "Too little.", "needs 20,000"),
        ([], "word\n" * 5000, "seven words"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_before_anything_is_written(extra, text, message, command, tmp_path, capsys):
    arguments = command("out", *extra)
    if text:
        write_jsonl(tmp_path / "text.jsonl", [{"text": text}])
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_ready_branches_refuse_another_teacher(command, tmp_path, capsys):
    assert main(["convert", str(tmp_path / "teacher"), str(tmp_path / "out"), "--preset", "faithful"]) == 1
    assert "read-twice distill" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert all(0 < branch_file.ready_branches(name).stat().st_size < 10e6 for name in ("faithful", "compact"))


@pytest.mark.slow
def test_the_ready_model_answers_from_beyond_its_short_windows_and_takes_lora(tmp_path):
    try:
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    except OSError:
        pytest.skip(f"{SMOLLM2} could not be downloaded")
    assert main(["convert", SMOLLM2, str(tmp_path / "model")]) == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype="float32")
    document = "The lighthouse keeper's name is Marguerite Okafor. " + "The tide comes in and goes out again. " * 16
    inputs = jrt_prompt(tokenizer, document, "What is the lighthouse keeper's name?", repeats=1)
    output = model.generate(**inputs, max_new_tokens=16)
    assert "Marguerite Okafor" in tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])

    model, ids = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")), tokenizer("Ring twice", return_tensors="pt")
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(2):
        losses.append(model(**ids, labels=ids["input_ids"]).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0]
