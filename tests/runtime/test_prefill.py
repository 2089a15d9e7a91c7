"""`prefill` reads as `generate` does, and calls of `generate` keep out of each other's way."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import close, tiny, tokens
from peft import LoraConfig, get_peft_model

from read_twice.runtime.generate import prefill

IDS, MASK = tokens(2, 9), (torch.arange(9) >= torch.tensor([[0], [4]])).long()


@pytest.mark.parametrize("wrapped", [False, True])
def test_prefill_leaves_the_state_of_generate_in_one_call(model, wrapped):
    model.generation_config.prompt_repeats = 2
    if getattr(model.config, "has_encoder", False):
        model.generation_config.prefix_strategy = "left_pad"
    if wrapped:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    expected, calls = model.generate(input_ids=IDS, attention_mask=MASK, **options), []
    model.get_decoder().register_forward_hook(lambda *_: calls.append(1))
    cache, logits = prefill(model, IDS, MASK)
    assert len(calls) == 1
    assert torch.equal(logits, expected.logits[0])
    for name, tensor in expected.cache.snapshot.named_tensors().items():
        assert torch.equal(cache.snapshot.named_tensors()[name], tensor), name


def test_prefill_continues_a_state(model):
    cache, _ = prefill(model, IDS[:, :5])
    same, logits = prefill(model, IDS, cache=cache)
    assert same is cache
    assert cache.get_seq_length() == 9
    close(logits, model(IDS, prefix_lengths=[5, 5]).logits[:, -1])


def test_a_failed_call_leaves_the_cache_as_it_was(model):
    def failing(input_ids, scores):
        if input_ids.shape[1] > 10:
            raise KeyboardInterrupt
        return scores

    cache, _ = prefill(model, IDS[:1, :5])
    before = cache.snapshot
    with pytest.raises(KeyboardInterrupt):
        model.generate(IDS[:1], cache=cache, logits_processor=[failing], max_new_tokens=4, num_beams=2)
    assert cache.snapshot is before


def test_a_logits_processor_can_call_forward_with_the_running_cache(model):
    cache, seen = model.cache_class(), []

    def looking_ahead(input_ids, scores):
        seen.append(model(scores.argmax(-1, keepdim=True), cache=cache.copy()).logits[:, -1])
        return scores

    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(IDS, cache=cache, logits_processor=[looking_ahead], **options)
    close(torch.stack(seen[:-1]), torch.stack(output.logits[1:]))


def test_threads_that_share_a_model_keep_their_own_plans():
    model, meeting = tiny("jrt"), threading.Barrier(3, timeout=60)
    plans = [{"prompt_repeats": 2}, {"prefix_strategy": "iterative"}, {"prefix_strategy": "left_pad"}]

    def in_step(input_ids, scores):
        meeting.wait()
        return scores

    def write(plan, processors=(in_step,)):
        return model.generate(IDS[:, :4], max_new_tokens=5, logits_processor=list(processors), **plan).tolist()

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(write, plans)) == [write(plan, ()) for plan in plans]
