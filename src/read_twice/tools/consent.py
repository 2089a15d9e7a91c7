"""Which calls need the user's yes, the words that ask for it, and what the answer means.

All that is needed to make a proposed call stands in those words, so nothing is kept between two steps.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from read_twice.text.messages import Message
from read_twice.text.tool_definitions import Tool
from read_twice.tools.calls import Call
from read_twice.tools.catalogue import spaced

READING_VERBS = re.compile(r"(get|(web )?search|find|list|read|show|view|look ?up|describe|count|calculate|compute)\b")
WRITING_VERBS = (
    r"add|append|insert|create|set|put|write|save|update|edit|replace|move|rename|delete|remove|drop|clear|purge|pop"
    r"|push|reset|send|run|exec\w*|lock|unlock|kill|cancel|install|hide|toggle|mark|archive|upload|publish|pay|buy|sell"
    r"|restart|stop|enable|disable|revoke|rotate|acknowledge|consume|erase|overwrite"
)
# A name that begins as a read and has one of these may do more, as `get_or_create` and `search_replace` do.
DOUBTFUL_WORDS = re.compile(rf"\b(and|or|then|sale|{WRITING_VERBS})\b")
# So may a tool that is described as "Deletes ..." or as "Gets the alerts, and clears them".
DOUBTFUL_CLAUSE = re.compile(rf"(^|\b(and|or|then|also) )({WRITING_VERBS})s?\b")
NAMESPACE_END = re.compile(r"[./:]|__")

YES = (
    r"y|yes|yeah|yep|yup|sure|ok|okay|confirm|confirmed|i confirm|proceed|go ahead|go on|go for it|do it|do that|do"
    r"|ja|jawohl|sí|si|sì|vale|oui|d accord|sim|tak|да|はい|是|是的|好|好的|네|예|evet|نعم|हाँ"
)
POLITE = r"please|thanks|thank you|bitte|danke|por favor|gracias|merci|s il vous plaît|grazie|per favore|пожалуйста"
PLAIN_YES = re.compile(rf"(({POLITE}) )?({YES})( ({YES}|{POLITE})){{0,4}}")
OPENS_WITH_NO = re.compile(
    r"(n|no|nope|nah|not|never|don t|do not|stop|cancel$|cancel (it|that)|abort|wait|forget it|nein|nicht|non|não|nee"
    r"|nie|нет|いいえ|不|不要|아니요|لا)(?!\S)"
)
PAUSES = re.compile(r"[\s,.!'\u2019\u00a1\u3001\u3002\uff01\uff0c]+")  # without the question mark

NEED = "To call {tool}, I need `{name}`{about}."
LEFT_OUT = "I left out {call}, which repeats a call or has values that you did not give."
WOULD_CALL = "I would call:"
GUESSED = "I guessed {names}."
GO_AHEAD = "Shall I go ahead?"
WHAT_TO_USE = "What should I use?"
DECLINED = "I have not called {tools}."
TOO_LATE = "I have called nothing, since you had said no. Ask again if you want it done."
REFUSAL = re.compile(r"I have not called \S+( or \S+)*\.|" + re.escape(TOO_LATE))
NEEDED = re.compile(r"^To call (\S+), I need `(.*?)`.*\n", re.MULTILINE)
PROPOSED = re.compile(r"^([^\s(]+)\((\{.*\})\)\n", re.MULTILINE)
QUESTION = re.compile(
    rf"(?:I left out .*\n)*(?:To call \S+, I need `.*\n)*(?:{re.escape(WHAT_TO_USE)}"
    rf"|{WOULD_CALL}\n(?:[^\s(]+\(\{{.*\}}\)\n)+(?:I guessed .*\n)?{re.escape(GO_AHEAD)})"
)


def only_reads(tool: Tool) -> bool:
    """As MCP's hints say, or failing those, as the verb that its name begins with does. In doubt, it writes."""
    hints = tool["annotations"] if isinstance(tool.get("annotations"), Mapping) else {}
    if hints.get("readOnlyHint") is not None:
        return hints["readOnlyHint"] is True
    own_name = spaced(NAMESPACE_END.split(tool["name"])[-1]).lower()
    is_doubtful = (
        hints.get("destructiveHint")
        or DOUBTFUL_WORDS.search(spaced(tool["name"]).lower())
        or DOUBTFUL_CLAUSE.search(spaced(str(tool.get("description") or "")).lower())
    )
    return bool(READING_VERBS.match(own_name)) and not is_doubtful


def marked_read_only(tools: Sequence[Tool], names: Mapping[str, bool]) -> list[Tool]:
    """The tools, with what the caller says of them as their `readOnlyHint`."""
    return [
        tool | {"annotations": {"readOnlyHint": names[tool["name"]]}} if tool["name"] in names else tool
        for tool in tools
    ]


class Question(NamedTuple):
    """What a reply asks the user.

    Attributes:
        proposed: the calls that a yes would make.
        needed: the tool and the parameter of each value that was not given.
    """

    proposed: list[Call]
    needed: list[tuple[str, str]]

    @property
    def tools(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in (*self.proposed, *self.needed)))

    def words(self, tools: Sequence[Tool], guessed: Sequence[str]) -> str:
        """`guessed` are the proposed arguments that could not be traced to the conversation."""
        parameters = {tool["name"]: (tool.get("parameters") or {}).get("properties") or {} for tool in tools}
        lines = [
            NEED.format(tool=tool, name=_visible(name), about=_about(name, parameters[tool].get(name)))
            for tool, name in self.needed
        ]
        if not self.proposed:
            return "\n".join([*lines, WHAT_TO_USE])
        lines.append(WOULD_CALL)
        lines += map(in_words, self.proposed)
        if guessed:
            lines.append(GUESSED.format(names=", ".join(f"`{_visible(name)}`" for name in guessed)))
        return "\n".join([*lines, GO_AHEAD])


def in_words(call: Call) -> str:
    """A call as the user is shown it, on one line."""
    return f"{call.name}({_visible(json.dumps(call.arguments, ensure_ascii=False))})"


def _about(name: str, parameter: Any) -> str:
    fields = parameter if isinstance(parameter, dict) else {}
    choices = " or ".join(map(str, fields.get("enum") or ()))
    about = " ".join(f"{choices or fields.get('description') or ''}".split()).rstrip(".")
    return f" ({_visible(about):.200})" if about not in ("", name) else ""


def _visible(text: str) -> str:
    """A character that does not show, or that reorders others, is written as JSON escapes it."""
    return "".join(letter if letter.isprintable() else json.dumps(letter)[1:-1] for letter in text)


def question_in(message: Message) -> Question | None:
    """What an assistant's message asks, if it is all in the words of a `Question`."""
    text = message["content"].strip().replace("\r\n", "\n")
    if message["role"] != "assistant" or not QUESTION.fullmatch(text):
        return None
    try:
        proposed = [Call(name, json.loads(given)) for name, given in PROPOSED.findall(text)]
    except (ValueError, RecursionError):
        return None
    return Question(proposed, NEEDED.findall(text))


def open_question(messages: Sequence[Message]) -> Question | None:
    """What a user's message after these would answer. Only the results of calls may stand in between."""
    last = next((message for message in reversed(messages) if message["role"] != "tool"), None)
    return None if last is None else question_in(last)


def follows_refusal(messages: Sequence[Message]) -> bool:
    """Whether the last of these is our own word that nothing was called."""
    return bool(messages) and messages[-1]["role"] == "assistant" and bool(REFUSAL.fullmatch(messages[-1]["content"]))


def _plain(text: str) -> str:
    return PAUSES.sub(" ", text.lower()).strip()


def is_yes(text: str) -> bool:
    """Whether it says yes and nothing else."""
    return bool(PLAIN_YES.fullmatch(_plain(text)))


def is_no(text: str) -> bool:
    """Whether it begins with a no, and offers no other number. Nothing but the wording of a reply depends on this."""
    return bool(OPENS_WITH_NO.match(_plain(text))) and not re.search(r"\d", text)


def with_answers_joined(messages: Sequence[Message], is_new_request: Callable[[str, Question], bool]) -> list[Message]:
    """The conversation as if no `Question` had been needed: a yes is left out, and any other answer joins its request.

    An answer stays a message of its own if it is a no, or if `is_new_request` says that it changes the subject.
    """
    joined: list[Message] = []
    place = None  # of the latest request
    for message in messages:
        question = open_question(joined) if message["role"] == "user" else None
        text = message["content"].strip()
        if question is None or place is None or is_no(text) or is_new_request(text, question):
            place = len(joined) if message["role"] == "user" else place
            joined.append(message)
            continue
        if joined[-1]["role"] == "assistant" and "tool_calls" not in joined[-1]:
            joined.pop()
        if not (question.proposed and is_yes(text)):
            label = " and ".join(name for _, name in question.needed) or "correction"
            joined[place] = joined[place] | {"content": f"{joined[place]['content']} ({label}: {text})"}
    return joined
