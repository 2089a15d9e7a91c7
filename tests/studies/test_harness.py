"""Our model for the real lm-evaluation-harness."""

import pytest
import torch
from helpers import byte_tokenizer, text_model
from selection_helpers import byte_teacher, document, question, selecting


@pytest.mark.parametrize("kind", ["jrt", "ssm"])
def test_the_harness_scores_continuations_outside_the_prefix(kind):
    instance = pytest.importorskip("lm_eval.api.instance").Instance
    from read_twice.studies.harness import ReadTwiceLM

    model, tokenizer = text_model(kind, initializer_range=0.3), byte_tokenizer()
    pairs = [("Is it?", " yes"), ("Is it?", " no!!!"), ("A longer one", "x"), ("Is it?", " y")]

    def likelihood(context, ending, prefix):
        ids, count = torch.tensor([tokenizer.encode(context + ending)]), len(ending)
        logits = model(ids, **{"prefix_lengths": [prefix]} if kind == "jrt" else {}).logits[0, -count - 1 : -1]
        return logits.log_softmax(-1).gather(1, ids[0, -count:, None]).sum().item()

    for repeats in (1, 2):
        harness = ReadTwiceLM(model, repeats, tokenizer=tokenizer, batch_size=3)
        found = harness.loglikelihood([instance("loglikelihood", {}, pair, 0) for pair in pairs])
        for (context, ending), (score, _) in zip(pairs, found, strict=True):
            context = "\n\n".join([context] * repeats)
            assert score == pytest.approx(likelihood(context, ending, len(context)), abs=1e-3)
            assert kind == "ssm" or score != pytest.approx(likelihood(context, ending, 0), abs=1e-3)
    (rolling,) = harness.loglikelihood_rolling([instance("loglikelihood_rolling", {}, ("Some text",), 0)])
    assert rolling == pytest.approx(likelihood(tokenizer.decode(harness.prefix_token_id), "Some text", 1), abs=1e-3)


def test_a_converted_model_scores_a_long_prompt_as_its_teacher_does():
    instance = pytest.importorskip("lm_eval.api.instance").Instance
    from read_twice.studies.harness import ReadTwiceLM

    ours, theirs = (ReadTwiceLM(model, tokenizer=byte_tokenizer()) for model in (selecting(), byte_teacher()))
    request = instance("loglikelihood", {}, (f"{document()}\n\n{question('Abel')}", " 100"), 0)
    assert ours.max_length == 2048
    assert ours.loglikelihood([request])[0][0] == pytest.approx(theirs.loglikelihood([request])[0][0], abs=1e-3)
