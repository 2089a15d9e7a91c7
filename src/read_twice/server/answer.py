"""An answer while it is written: its tokens, the reasoning, words and calls that they hold, and what steers them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, StoppingCriteria

from read_twice.runtime.limits import Limits
from read_twice.server.job import Channel, Delta, Job, Result
from read_twice.server.prompts import Prepared
from read_twice.server.settings import say
from read_twice.support.checks import require
from read_twice.text.detokenizer import LONGEST_CHARACTER, REPLACEMENT, Detokenizer
from read_twice.text.encoding import TextGuard
from read_twice.text.reasoning import REASONING, may_open_reasoning, split_reasoning
from read_twice.tools.consent import question_in

SEARCHED = 8192  # characters for each new token. A longer answer is looked at after every few, to keep the time linear.


def without_start_of(marks: Iterable[str], text: str) -> str:
    """The text without an end that may yet turn out to begin one of the marks."""
    end = len(text)
    for mark in marks:
        start = text.find(mark[0], max(0, len(text) + 1 - len(mark)), end)
        while start >= 0 and not mark.startswith(text[start:]):
            start = text.find(mark[0], start + 1, end)
        end = end if start < 0 else start
    return text[:end]


def _last_character(prepared: Prepared, guard: TextGuard) -> list[int]:
    """The prompt's last tokens. Some decoders drop the space at the start of a text, which a completion must keep."""
    last = prepared.ids[-LONGEST_CHARACTER:]
    return [] if guard.tokenizer.decode(last).endswith(REPLACEMENT) else last


class PartialAnswer:
    """Sends on whatever later tokens cannot change, so that a stream adds up to the whole reply."""

    def __init__(self, job: Job, prepared: Prepared, result: Result, guard: TextGuard, channel: Channel) -> None:
        self.job = job
        self.prepared = prepared
        self.result = result
        self.guard = guard
        self.channel = channel
        self.form = prepared.prompter.format if prepared.prompter and prepared.tools.shown else None
        self.ends: list[int] = []  # tokens
        self.has_ended = False  # by one of those, or by a stop text
        self.limits: Limits | None = None  # of one of our models
        self.ids: list[int] = []
        self.echo = ""  # what stands before the answer in the reply
        self._decoded = Detokenizer(
            guard.tokenizer, after=() if job.prompt is None else _last_character(prepared, guard)
        )
        self._unseen = 0  # tokens

    def add(self, token: int) -> None:
        if self.has_ended:
            return
        self.result.new_tokens += 1
        self.has_ended = token in self.ends
        self._decoded.add([] if self.has_ended else [token])
        self.ids.append(token)
        self._unseen += 1
        if self._unseen * SEARCHED >= len(self._decoded.text):
            self._unseen = 0
            self._send(is_last=False)

    def finish(self) -> None:
        self._decoded.add([], is_last=True)
        self._send(is_last=True)
        result = self.result
        result.is_cut = result.is_cut or not self.has_ended
        result.text = self.echo + result.text
        result.reasoning_tokens = min(len(self.guard.plain(result.reasoning)), result.new_tokens)
        outrun = self.limits and self.limits.warning_after(result.prompt_tokens + result.new_tokens - 1)
        if outrun and outrun not in result.warnings:
            result.warnings.append(outrun)
        reused = f"Reused {result.cached_tokens:,} of {result.prompt_tokens:,} prompt tokens"
        say(f"{reused}, and wrote {result.new_tokens:,}.")
        self.channel.finish(result)

    def _send(self, is_last: bool) -> None:
        reasoning, words = self._split(is_last)
        sent = self.result
        is_json = self.prepared.tools.schema is not None
        is_question = is_last and question_in({"role": "assistant", "content": words}) is not None
        stops = () if is_json or is_question else self.job.stop  # a stop would leave either invalid
        done = len(sent.text)  # no stop begins in what was sent
        if places := [place for stop in stops if (place := words.find(stop, done)) >= 0]:
            words = words[: min(places)]
            self.has_ended = True
            sent.is_cut = False
        elif not is_last:
            words = words[:done] + without_start_of(stops, words[done:])
        delta = Delta(self.guard.special.sub("", reasoning)[len(sent.reasoning) :], words[len(sent.text) :])
        sent.reasoning += delta.reasoning
        sent.text += delta.text
        if any(delta) or (sent.new_tokens == 1 and not is_last):
            self.channel.send(delta)

    def _split(self, is_last: bool) -> tuple[str, str]:
        """The reasoning and the words so far. At the end it also reads the calls, which are sent only whole."""
        text = self.prepared.opening + self._decoded.text
        tools = self.prepared.tools
        if self.job.prompt is not None:
            return "", self.guard.special.sub("", text)
        reasoning, words = split_reasoning(text)
        if reasoning is not None:
            is_open = not is_last and not words
            reasoning = without_start_of(REASONING.values() if is_open else (), reasoning)
            words = words.lstrip()
        elif not is_last and may_open_reasoning(text):
            return "", ""
        if is_last:
            reply = tools.read(self.form, words, self.has_ended, self.guard.special)
            self.result.calls = reply.calls
            self.result.proposed = reply.proposed
            self.result.is_cut = not reply.is_finished
            return (reasoning or "").strip(), reply.text
        if self.form is not None:
            words = words[: self.form.start_of_calls(words)].rstrip()
        return (reasoning or "").strip(), self.guard.special.sub("", words) if tools.schema is None else words


class Penalties(LogitsProcessor):
    """`logit_bias` and the two penalties, as OpenAI defines them."""

    def __init__(self, job: Job, prompt_width: int) -> None:
        self.job = job
        self.prompt_width = prompt_width

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        answer = input_ids[:, self.prompt_width :]
        counts = torch.zeros_like(scores).scatter_add_(1, answer, torch.ones_like(answer, dtype=scores.dtype))
        scores = scores - self.job.frequency_penalty * counts - self.job.presence_penalty * (counts > 0)
        if self.job.biases:
            tokens, biases = zip(*self.job.biases.items(), strict=True)
            require(max(tokens) < scores.shape[1], f"`logit_bias` names token {max(tokens)}, which the model lacks.")
            scores[:, list(tokens)] += scores.new_tensor(biases)
        return scores


class Streaming(StoppingCriteria):
    """Stops `generate` when an answer has ended, and is also its streamer. `pause` is called at each step."""

    def __init__(self, answer: PartialAnswer, prompt_width: int, pause: Callable[[], None]) -> None:
        self.answer = answer
        self.prompt_width = prompt_width
        self.pause = pause

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        self.pause()
        return torch.full((len(input_ids),), self.answer.has_ended, device=input_ids.device)

    def put(self, ids: Tensor) -> None:
        """As a streamer, which is first given the prompt."""
        tokens = ids.flatten().tolist()[self.prompt_width :]
        self.prompt_width = 0
        for token in tokens:
            self.answer.add(token)

    def end(self) -> None:
        pass
