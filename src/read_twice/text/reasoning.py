"""Turns a model's reasoning off where its chat template allows, and tells reasoning from the answer."""

import re
from collections.abc import Mapping
from typing import Any

from read_twice.text.templates import ASK, Renderer

# gpt-oss writes each part of a reply in a channel. The words of these headings are ordinary tokens.
ANALYSIS = "<|channel|>analysis<|message|>"
ANSWER_HEADING = "<|channel|>final<|message|>"
NEXT_CHANNEL = "<|start|>assistant"
REASONING = {  # how a block opens, and how it closes
    **{f"<{tag}>": f"</{tag}>" for tag in ("think", "thinking", "thought", "reasoning", "scratch_pad", "seed:think")},
    "[THINK]": "[/THINK]",
    ANALYSIS: "<|end|>",
    "<|channel>thought": "<channel|>",
    "Here is my thought process:": "Here is my response:",
}
OPENING = re.compile(rf"\s*({'|'.join(map(re.escape, REASONING))})")
SWITCHES = ("enable_thinking", "thinking")  # Qwen's, SmolLM3's and Nemotron 3's variable; DeepSeek's and Granite's
THINK, NO_THINK = "/think", "/no_think"  # Nemotron Nano 2 looks for these in the system message


def without_thinking(
    renderer: Renderer, system: str | None, variables: Mapping[str, Any]
) -> tuple[str | None, dict[str, Any]]:
    """The system message and the template's variables, with thinking off unless they say otherwise."""

    def has_an_effect(switch: str) -> bool:
        on, off = (renderer.render([ASK], [], {**variables, switch: value}, is_prompt=True) for value in (True, False))
        return on != off

    if switches := [switch for switch in SWITCHES if renderer.mentions(switch) and has_an_effect(switch)]:
        is_chosen = any(switch in variables for switch in switches)
        return system, {**variables} if is_chosen else {**variables, **dict.fromkeys(switches, False)}
    if renderer.mentions(NO_THINK) and not any(word in (system or "") for word in (THINK, NO_THINK)):
        return f"{system} {NO_THINK}" if system else NO_THINK, dict(variables)
    return system, dict(variables)


def open_block(prompt: str) -> str:
    """The opening mark of a block of reasoning that a prompt ends with, or nothing."""
    return next((mark for mark in REASONING if prompt.rstrip().endswith(mark)), "")


def split_reasoning(reply: str) -> tuple[str | None, str]:
    """The block of reasoning that a reply starts with, or None, and the rest. One that never ends leaves no rest."""
    if not (opening := OPENING.match(reply)):
        return None, reply.removeprefix(ANSWER_HEADING)
    reasoning, _, answer = reply[opening.end() :].partition(REASONING[opening[1]])
    if opening[1] == ANALYSIS and (NEXT_CHANNEL + ANSWER_HEADING).startswith(answer):
        return reasoning, ""
    return reasoning, answer.removeprefix(NEXT_CHANNEL).removeprefix(ANSWER_HEADING)


def may_open_reasoning(start: str) -> bool:
    """Whether a reply that starts so could yet turn out to open a block, or an answer's heading."""
    return any(mark.startswith(start.lstrip()) for mark in (*REASONING, ANSWER_HEADING))
