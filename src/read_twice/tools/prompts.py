"""Shows tools and a conversation to a model, alike in training, evaluation and serving."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from read_twice.support import settings
from read_twice.support.checks import require
from read_twice.text.encoding import TextGuard
from read_twice.text.frame import Framer
from read_twice.text.messages import Message
from read_twice.text.prompt import LAYOUTS, prompt_text
from read_twice.text.reasoning import open_block, without_thinking
from read_twice.text.templates import ASK, Renderer, set_chat_template
from read_twice.text.tool_definitions import Tool, in_json_schema, with_type_names
from read_twice.tools.call_format import ONE_A_LINE, PYTHON_LIST, CallFormat
from read_twice.tools.calls import Call, write_calls
from read_twice.tools.own_template import RECORD, OwnTemplate, has_own_template, own_template, refusal_of
from read_twice.tools.schemas import referred_part
from read_twice.training import resuming

PAPER = "json"  # the gating paper's
TEMPLATE = "template"  # the model's own
PRIMED = "primed"  # ours, with an example
BRIEF = "brief"  # ours, for a model that has learned it
STYLES = (PAPER, TEMPLATE, PRIMED, BRIEF)
COMPACT = "compact"  # no longer a choice, but models were tuned in it
STORED_STYLES = (*STYLES, COMPACT)
RECORD_VERSION = 1
NO_CALL = "None of these tools fits."  # for a training record that has no words in place of a call

LIST_INSTRUCTION = "Reply only with calls to these functions, as [name(parameter=value), ...], or with [] if none fits."
INSTRUCTION = "You call functions to carry out the user's request. Give an optional parameter only if the request does."
OUR_FORMAT = ONE_A_LINE
EXAMPLE_TOOL = {
    "name": "book_table",
    "description": "Books a table at a restaurant.",
    "parameters": {
        "properties": {
            "restaurant": {"type": "string", "description": "The name of the restaurant."},
            "guests": {"type": "integer", "description": "The number of guests."},
            "tip": {"type": "number", "description": "The rate of the tip."},
            "outdoors": {"type": "boolean", "description": "Whether to sit outside. Default is false."},
        },
        "required": ["restaurant", "guests"],
    },
}
EXAMPLES = [
    (
        "Book a table for four at Luigi's, with a 5% tip.",
        [Call("book_table", {"restaurant": "Luigi's", "guests": 4, "tip": 0.05})],
    ),
    (
        "Book for 2 at Sakura and for 6 outdoors at The Anchor.",
        [
            Call("book_table", {"restaurant": "Sakura", "guests": 2}),
            Call("book_table", {"restaurant": "The Anchor", "guests": 6, "outdoors": True}),
        ],
    ),
]


@dataclass(frozen=True)
class Prompting:
    """How a model is shown its tools, and how many times it reads them and the request."""

    style: str = PAPER
    repeats: int = 1


def describe(tool: Tool, style: str) -> str:
    """The whole schema as JSON; one line without the parameters' descriptions; or for ours, a line a parameter."""
    tool = in_json_schema(tool) | ({} if style in (PRIMED, BRIEF) else {"parameters": _in_bfcl_words(tool)})
    schema = tool["parameters"]
    about = str(tool["description"]).split()
    if style == PAPER:
        return json.dumps(tool, ensure_ascii=False)
    if style != COMPACT:
        return "\n".join([" ".join([f"{tool['name']}:", *about]), *_parameter_lines(schema, schema, "")])
    listed = (
        f"{name}{'' if name in schema.get('required', ()) else '?'}: {item.get('type', 'any')}"
        for name, item in schema.get("properties", {}).items()
    )
    return " ".join([f"{tool['name']}({', '.join(listed)})", *about])


def _in_bfcl_words(tool: Tool) -> Any:
    return with_type_names(tool.get("parameters") or {"type": "object", "properties": {}}, {})


def _parameter_lines(schema: Any, root: dict[str, Any], indent: str) -> list[str]:
    """Those of objects inside others too, three deep."""
    lines = []
    for name, given in (schema.get("properties") or {}).items() if len(indent) < 6 else ():
        item = resolved(given, root)
        inner = resolved(item.get("items", {}), root)
        kind = f"{item.get('type', 'any')}" + (f" of {inner['type']}" if "type" in inner else "")
        notes = [kind, *([] if name in schema.get("required", ()) else ["optional"])]
        choices = item.get("enum", inner.get("enum"))
        about = [*str(item.get("description", "")).split(), *(["One of", _as_json(choices)] if choices else [])]
        lines.append(" ".join([f"{indent}- {name} ({', '.join(notes)}){':' * bool(about)}", *about]))
        lines += _parameter_lines(inner or item, root, indent + "  ")
    return lines


def resolved(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """With what it refers to, and of several kinds the first, as pydantic writes them. The grammar takes them all."""
    schema = dict(schema) if isinstance(schema, dict) else {}
    first: Any = next(iter(schema.get("anyOf") or ()), {})
    schema = (first if isinstance(first, dict) else {}) | schema
    referred = referred_part(root, schema["$ref"]) if isinstance(schema.get("$ref"), str) else None
    return (referred if isinstance(referred, dict) else {}) | schema


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def calls_of(message: Message) -> list[Call]:
    return [Call(**call["function"]) for call in message.get("tool_calls", ())]


def as_one_text(messages: Sequence[Message]) -> str:
    """A conversation for the styles that have one message. Speakers are named once the assistant has spoken."""
    said = [(m["role"], write_calls(calls_of(m)) if "tool_calls" in m else m["content"].strip()) for m in messages]
    has_replied = any(role == "assistant" for role, _ in said)
    return "\n\n".join(f"{role.title()}: {words}" if has_replied else words for role, words in said if words)


class ToolPrompter:
    """Makes the prompts of one style.

    Attributes:
        format: in which the model is to write its calls; None for a template whose own is not supported.
        is_trained: whether the model was trained to call tools in this style, and so decides for itself.
        open_reasoning: the mark of a block of reasoning that each prompt leaves open, if it does.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompting: Prompting, variables: Mapping[str, Any] | None = None
    ) -> None:
        style = prompting.style
        repeats = prompting.repeats
        require(style in STORED_STYLES, f"The style must be one of {', '.join(STYLES)}, not {style!r}.")
        variables = variables or {}
        self.style = style
        self.repeats = repeats
        self.is_trained = style != PRIMED or tuned_style(tokenizer) == prompting
        self.guard = TextGuard(tokenizer)
        if style in (PRIMED, BRIEF) and not tokenizer.chat_template:
            set_chat_template(tokenizer := copy.copy(tokenizer), "plain")
        self.tokenizer = tokenizer
        self.renderer = Renderer(tokenizer)
        self.renderer.require_variables(variables)
        self.switch, self.variables = without_thinking(self.renderer, None, variables)
        self.template: OwnTemplate | None = own_template(tokenizer, variables) if style == TEMPLATE else None
        self.format: CallFormat | None
        if self.template is not None:
            self.format, self.open_reasoning = self.template.format, open_block(self.template.opened_thought)
        elif style in (PRIMED, BRIEF):
            self.format, self.open_reasoning = OUR_FORMAT, open_block(self._render([ASK]))
        else:
            self.format = PYTHON_LIST
            self.open_reasoning = ""
            self.framer = Framer(tokenizer, variables=variables)
        ends = (self.renderer.turn_end, self.renderer.call_end, tokenizer.eos_token_id)
        self.ends = [token for token in dict.fromkeys(ends) if token is not None]

    def supported_format(self) -> CallFormat:
        if self.format is None:
            raise ValueError(refusal_of(self.tokenizer))
        return self.format

    def prompt(self, tools: Sequence[Tool], messages: Sequence[Message], has_example: bool = True) -> list[int]:
        """The ids up to the reply."""
        if self.template is not None:
            return self.template.prompt([*map(in_json_schema, tools)], messages, self.repeats)
        if self.style in (PRIMED, BRIEF):
            return self.guard.encode(self._render(self.plain_turns(tools, messages, has_example)))
        context = "\n".join([LIST_INSTRUCTION, *(describe(tool, self.style) for tool in tools)])
        cue = None if self.framer.is_chat else "Calls:"
        return self.framer.whole(prompt_text(context, as_one_text(messages), cue, self.repeats, LAYOUTS[0])).tolist()

    def example(self, tools: Sequence[Tool], messages: Sequence[Message]) -> tuple[list[int], list[int]]:
        """The ids of the prompt, and of the last message with the tokens that end it. May raise a ValueError."""
        *earlier, reply = messages
        ends = [
            token for token in dict.fromkeys((self.renderer.turn_end, self.tokenizer.eos_token_id)) if token is not None
        ]
        if reply["content"] in ("", "[]") and not calls_of(reply):
            reply = reply | {"content": NO_CALL}
        if self.template is not None:
            prompt, answer = self.template.example([*map(in_json_schema, tools)], [*earlier, reply], self.repeats)
            return prompt, answer + [token for token in ends if token not in answer]
        if self.style in (PRIMED, BRIEF):
            text = OUR_FORMAT.write(calls_of(reply)) if calls_of(reply) else reply["content"]
        else:
            text = " " * (not self.framer.is_chat) + write_calls(calls_of(reply))
        return self.prompt(tools, earlier), self.guard.plain(text) + ends

    def _render(self, messages: Sequence[Message]) -> str:
        return self.renderer.render(self.guard.hide(messages), [], self.guard.hide(self.variables), is_prompt=True)

    def plain_turns(
        self, tools: Sequence[Tool], messages: Sequence[Message], has_example: bool = True
    ) -> list[Message]:
        """Plain turns, which any template takes. The last one has the tools, and then the request again."""
        system = [message["content"] for message in messages if message["role"] in ("system", "developer")]
        turns: list[Message] = []
        for message in messages:
            role = message["role"]
            text = message["content"].strip()
            if role == "tool":
                role = "user"
                text = f"Result: {text}"
            elif "tool_calls" in message:
                text = OUR_FORMAT.write(calls_of(message))
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += f"\n\n{text}"
            elif role in ("user", "assistant"):
                turns.append({"role": role, "content": text})
        request = next((m["content"].strip() for m in reversed(messages) if m["role"] == "user"), "")
        last = turns.pop()["content"] if turns and turns[-1]["role"] == "user" else ""
        follows_results = messages[-1]["role"] == "tool"
        if tools:
            asking = "\n\n".join([_with_tools(tools, request if follows_results else last)] * self.repeats)
            last = f"{last}\n\n{asking}" if follows_results else asking
        elif follows_results:
            last = f"{last}\n\nThe request was: {request}\nTell me in a sentence what the result says."
        shown: list[Message] = []
        for number, (asked, calls) in enumerate(EXAMPLES if tools and has_example and self.style == PRIMED else ()):
            shown.append({"role": "user", "content": _with_tools([EXAMPLE_TOOL] * (number == 0), asked)})
            shown.append({"role": "assistant", "content": OUR_FORMAT.write(calls)})
        shown += [*turns, {"role": "user", "content": last}]
        lead = "\n\n".join(filter(None, [INSTRUCTION if tools else "", *system, self.switch]))
        if lead and self.renderer.shows_system:
            return [{"role": "system", "content": lead}, *shown]
        return [shown[0] | {"content": f"{lead}\n\n{shown[0]['content']}".lstrip()}, *shown[1:]]


def _with_tools(tools: Sequence[Tool], request: str) -> str:
    return "\n\n".join([*(f"Function {describe(tool, PRIMED)}" for tool in tools), f"Request: {request}"])


def record_style(tokenizer: PreTrainedTokenizerBase, prompting: Prompting) -> None:
    """In the tokenizer, which is saved and pushed with a model and with an adapter alike."""
    tokenizer.init_kwargs[RECORD] = {"version": RECORD_VERSION, "style": prompting.style, "repeats": prompting.repeats}


def tuned_style(tokenizer: PreTrainedTokenizerBase) -> Prompting | None:
    """The one that `tools sft` tuned this tokenizer's model in, if it did."""
    if record := tokenizer.init_kwargs.get(RECORD):
        is_known = isinstance(record, dict) and record.get("version") == RECORD_VERSION
        require(is_known, f"The tokenizer's `{RECORD}` is of a newer release. Upgrade read-twice.")
        return Prompting(record["style"], record["repeats"])
    if not tokenizer.name_or_path:
        return None
    folder = Path(tokenizer.name_or_path)  # earlier releases left only the run's settings, which a study keeps above
    return recorded_style(folder) or (recorded_style(folder.parent) if folder.name == "model" else None)


def recorded_style(folder: str | Path) -> Prompting | None:
    """That of the evaluation, the study's arm or the `tools sft` run in a folder."""
    for name, section, prefix in ((settings.NAME, "prompting", ""), (resuming.NAME, "settings", "--")):
        path = Path(folder) / name
        fields: Any = settings.read_settings(path).get(section) if path.is_file() else None
        if isinstance(fields, dict) and fields.get(f"{prefix}style") in STORED_STYLES:
            return Prompting(fields[f"{prefix}style"], fields.get(f"{prefix}repeats") or 1)
    return None


def usual_style(tokenizer: PreTrainedTokenizerBase, ours: str = PRIMED) -> Prompting:
    """The one that the model was tuned in, or else its template's own, or else ours."""
    return tuned_style(tokenizer) or Prompting(TEMPLATE if has_own_template(tokenizer) else ours)
