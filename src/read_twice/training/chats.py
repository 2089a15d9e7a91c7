"""Turns a conversation into one example for each answer."""

import re
from dataclasses import replace
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from read_twice.support.checks import require
from read_twice.text.conversations import Conversation
from read_twice.text.encoding import TextGuard
from read_twice.text.messages import split_results
from read_twice.text.templates import Renderer, UnfitTemplateError
from read_twice.training.examples import Example

SEAL_RESULT = re.compile(r"'API_call_\d+'")  # Seal-Tools' name for what another call returns


class Encoded(NamedTuple):
    """Each remark says what the record has that was not used as it stands."""

    examples: list[Example]
    remarks: list[str]


class AnswerEncoder:
    """Tokenizes each prompt exactly as it would be at generation time, so that the prefix is the same there.

    `stops` gathers the tokens with which the answers end.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.guard = TextGuard(tokenizer)
        self.renderer = Renderer(tokenizer)
        self.stops: set[int] = set()

    def __call__(self, conversation: Conversation) -> Encoded:
        replies = [message for message in conversation.messages if message["role"] == "assistant"]
        if replies and all("weight" in reply for reply in replies):
            return Encoded([], ["only answers with a `weight` of 0 or a false `label`, which are left out"])
        if any(SEAL_RESULT.search(str(reply.get("tool_calls"))) for reply in replies):
            return Encoded([], ["a call that needs the result of another in its turn; they are left out"])
        if not conversation.is_plain:
            return self._chat(conversation)
        prompt, completion = (message["content"] for message in conversation.messages)
        end = self.tokenizer.eos_token or ""
        before, answer = self._tokens(prompt, completion.removesuffix(end) + end)
        start = [] if before[: len(self.guard.start_tokens)] == self.guard.start_tokens else self.guard.start_tokens
        return Encoded([_example(start + before, answer)], [])

    def reply(self, text: str) -> list[int]:
        """The ids of an answer to a prompt that was made elsewhere, with the token that ends it."""
        if not self.tokenizer.chat_template:
            return self._with_stop(self.guard.plain(f" {text}"))
        end = self.renderer.turn_end
        return self._with_stop(self.guard.plain(text) + ([] if end is None else [end]))

    def _chat(self, conversation: Conversation) -> Encoded:
        if not self.tokenizer.chat_template:
            raise UnfitTemplateError("The tokenizer has no chat template for this record.", "plain")
        conversation = self._with_one_notation(conversation)
        messages, tools, options = self.guard.hide([conversation.messages, conversation.tools, conversation.options])
        answers = [
            n for n, message in enumerate(messages) if message["role"] == "assistant" and "weight" not in message
        ]
        require(any(answers), "The chat has no assistant message to learn from after its first message.")
        examples = []
        remarks = []
        if _calls_an_unknown_tool(conversation):
            remarks.append("a call to a tool that they do not define, which teaches the model to guess names")
        for index in answers:
            if index == 0:
                remarks.append("an answer before any prompt, which is only context")
                continue
            lost = self.renderer.check(messages[: index + 1], tools, options)
            remarks += [f"{what}, which the chat template leaves out" for what in lost]
            if not (messages[index]["content"].strip() or "tool_calls" in messages[index]):
                remarks.append("an empty answer, which teaches the model to say nothing")
            prompt = self.renderer.render(messages[:index], tools, options, is_prompt=True)
            whole = self.renderer.render(messages[: index + 1], tools, options)
            if not whole.startswith(prompt) or whole == prompt:
                raise UnfitTemplateError(
                    f"With message {index + 1} added, the chat template rewrites the text before it, so the answer "
                    "cannot be told from its prompt.",
                    "plain",
                )
            before, answer = self._tokens(prompt, whole[len(prompt) :])
            examples.append(_example(before, self._with_stop(answer)))
        return Encoded(examples, remarks)

    def _with_one_notation(self, conversation: Conversation) -> Conversation:
        """Tools and calls are the template's to write, unless the chat's own system message says how they look."""
        if not conversation.lists_its_tools:
            return conversation.with_tags_read() if conversation.tools else conversation
        system = "".join(message["content"] for message in conversation.messages if message["role"] == "system")
        messages = conversation.messages
        if self.renderer.mentions("<tool_response>"):  # the template would put each result in these tags again
            messages = [
                message | {"content": text}
                for message in messages
                for text in (split_results(message["content"]) if message["role"] == "tool" else [message["content"]])
            ]
        unlisted = [tool for tool in conversation.tools if tool["name"] not in system]
        return replace(conversation, messages=messages, tools=unlisted)

    def _tokens(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        before = self.guard.encode(prompt)
        whole = self.guard.encode(prompt + answer)
        if whole[: len(before)] != before:  # a token spans the boundary, which it cannot when generating
            return before, self.guard.encode(answer)
        return before, whole[len(before) :]

    def _with_stop(self, answer: list[int]) -> list[int]:
        """Notes the token that ends the answer. Where the template has none, the tokenizer's own is added."""
        ends = [token for token in (self.renderer.turn_end, self.renderer.call_end) if token in answer]
        self.stops.update(token for token in ends if token is not None)
        eos = self.tokenizer.eos_token_id
        return answer if ends or eos is None or eos in answer else [*answer, eos]


def _calls_an_unknown_tool(conversation: Conversation) -> bool:
    called = {call["function"]["name"] for m in conversation.messages for call in m.get("tool_calls", ())}
    return not conversation.lists_its_tools and not called <= {tool["name"] for tool in conversation.tools}


def _example(prompt: list[int], answer: list[int]) -> Example:
    return Example.supervised_from(torch.tensor(prompt + answer), len(prompt))
