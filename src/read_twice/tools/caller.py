"""One step of a conversation with tools: which to show, the prompt, the grammar, and what the reply means."""

import json
import re
import threading
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from read_twice.configuration.base import RecurrentConfig
from read_twice.documents.answers import continuation_ids, end_tokens
from read_twice.documents.select import Budget, Selector
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.fingerprint import fingerprint
from read_twice.runtime.generate import prefill
from read_twice.runtime.plan import copies_of_prompt
from read_twice.support.checks import require
from read_twice.text.encoding import shared_start
from read_twice.text.messages import Message
from read_twice.text.reasoning import split_reasoning
from read_twice.text.tables import require_writable
from read_twice.text.tool_definitions import Schema, Tool, arguments_schema, read_tools
from read_twice.tools.calls import Call
from read_twice.tools.catalogue import MAX_TOOLS, Catalogues
from read_twice.tools.fitting import Fitter, Groups, exchanges_of, in_order
from read_twice.tools.grammar import ANY_TEXT, Grammar, GrammarLogitsProcessor, json_reply, lexicon_of
from read_twice.tools.grounding import Grounding, KeepCalling
from read_twice.tools.prompts import PRIMED, ToolPrompter, calls_of

SHORTEST_OPENING = 16  # tokens


class OpeningState:
    """It holds the latest opening alone. One that it lacks is read by the same calls, so reuse changes no answer."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self._kept: tuple[tuple[str, list[int]], RecurrentCache] | None = None

    def split(
        self, opening: Sequence[int], rows: Sequence[Sequence[int]], options: Mapping[str, Any]
    ) -> tuple[list[RecurrentCache], Sequence[Sequence[int]]]:
        """The state after as much of `opening` as every row begins with, and their rests. Or none, and the rows.

        `generate`'s `options`, and a penalty on repeats among them, may need to see whole prompts.
        """
        config = self.model.config
        shared = min(shared_start(opening, row[:-1]) for row in rows)
        is_causal = isinstance(config, RecurrentConfig) and not config.has_encoder
        has_a_learned_prompt = getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)
        is_plain = is_causal and not has_a_learned_prompt and not options
        if shared < SHORTEST_OPENING or not is_plain or copies_of_prompt(self.model, {}) > 1:
            return [], rows
        key = (fingerprint(self.model.get_decoder()), list(opening[:shared]))
        kept = self._kept
        if kept is None or kept[0] != key:
            self._kept = kept = key, prefill(self.model, torch.tensor([key[1]]))[0]
        return [kept[1]], [row[shared:] for row in rows]


AUTO = "auto"
REQUIRED = "required"
NONE = "none"
ANOTHER_TOOL = {"name": "_", "description": "", "parameters": {"type": "object", "properties": {}}}
FOLLOW_UP = re.compile(r"\W*(and|also|again|now|same|then|(what|how) about)\b", re.IGNORECASE)


@dataclass(frozen=True)
class ToolReply:
    """What `Toolbox.call` returns.

    Attributes:
        calls: each with its `name` and its `arguments`, which are valid under the tool's schema.
        text: the model's words, in place of calls or before them.
        shown: the names of the tools that the model was shown.
        is_finished: false if `max_new_tokens` cut the reply short. A call that was not finished is left out.
        reasoning: what a model that thinks wrote first, or None.
    """

    calls: list[Call]
    text: str
    shown: list[str]
    is_finished: bool = True
    reasoning: str | None = None

    def as_message(self) -> dict[str, Any]:
        """The assistant's message in OpenAI's form, to append to the conversation before the calls' results."""
        made = [
            {"id": uuid.uuid4().hex[:9], "type": "function", "function": {"name": name, "arguments": _as_json(given)}}
            for name, given in self.calls
        ]
        return {"role": "assistant", "content": self.text} | ({"tool_calls": made} if made else {})


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class ToolRequest(NamedTuple):
    """One step of a conversation with tools.

    Attributes:
        messages: as `read_messages` gives them.
        tools: all that are offered.
        choice: "auto", "required" or "none".
        named: the one tool that must be called, if there is one.
        is_single: whether the reply may hold only one call.
        shows_all: whether to show every tool if they fit.
        schema: what a reply in words is held to, as JSON.
        copies: how many times `generate` will read the prompt.
        context: passages to show before the request, which play no part in choosing its tools.
    """

    messages: Sequence[Message]
    tools: Sequence[Tool]
    choice: str = AUTO
    named: str | None = None
    is_single: bool = False
    shows_all: bool = False
    schema: Schema | None = None
    copies: int = 1
    context: str = ""


class ToolPrompt(NamedTuple):
    """`ids` for the model to read, the tools that they show, and any grammar and checks for the reply.

    `system` is the system message that they begin with, if there is one.
    """

    ids: list[int]
    shown: list[Tool]
    grammar: str | None
    grounding: Grounding | None = None
    system: Sequence[Message] = ()

    def checked(self, calls: list[Call]) -> list[Call]:
        return calls if self.grounding is None else self.grounding.kept(calls)


def checked_tools(given: Iterable[Any]) -> list[Tool]:
    """Read, and refused now if one is `strict` and cannot be enforced."""
    tools = read_tools(list(given), "`tools`")
    require(len(tools) <= MAX_TOOLS, f"There may be at most {MAX_TOOLS:,} tools. Offer fewer.")
    require_writable(tools)
    names: set[str] = set()
    for tool in tools:
        name = tool["name"]
        require(name not in names, f"Two tools are named {name}. Rename one.")
        require(
            re.fullmatch(r"[^\s\"'\\<>(){}\[\]]+", name),
            f"The tool {name!r:.80} needs a name without spaces, quotes or brackets.",
        )
        names.add(name)
        if tool.get("strict"):
            arguments_schema(tool)
    return tools


class ToolCaller:
    """Prepares prompts and reads replies for any tools. `Toolbox`, the server and `tools eval` all use one.

    Without a `selector`, every tool is shown.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, selector: Selector | None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.selector = selector
        self._lock = threading.Lock()
        self._opening = OpeningState(model)
        if selector is not None:
            # An embedder also turns away some requests that name their tool, so the caller must ask for it.
            is_named = selector.embedder is not None and not selector.embedder.is_default
            self.catalogues = Catalogues(tokenizer, selector.vocabulary, selector.embedder if is_named else None)

    def prepare(self, prompter: ToolPrompter, request: ToolRequest, has_grammar: bool = True) -> ToolPrompt:
        return self._prompt(prompter, request, self._choose(prompter, request), has_grammar)

    def prepare_if_needed(self, prompter: ToolPrompter, request: ToolRequest) -> ToolPrompt | None:
        """None for a chat in which no tool has been used and none fits, which is then like any other."""
        groups = self._choose(prompter, request)
        return self._prompt(prompter, request, groups, True) if groups or has_used_tools(request.messages) else None

    def _choose(self, prompter: ToolPrompter, request: ToolRequest) -> Groups:
        require(request.messages[-1]["role"] != "assistant", "The last message must be the user's, or a tool's result.")
        offered = [] if request.choice == NONE else [t for t in request.tools if request.named in (None, t["name"])]
        if self.selector is None or not offered:
            return [[tool] for tool in offered]
        budget = Budget(self.selector.slots, request.copies)
        may_all_fit = request.shows_all and len(offered) < budget.slots  # each takes a token at least
        if may_all_fit and len(prompter.prompt(offered, request.messages)) <= budget.prompt:
            return [[tool] for tool in offered]
        return self._groups(prompter, request, offered)

    def _prompt(self, prompter: ToolPrompter, request: ToolRequest, groups: Groups, has_grammar: bool) -> ToolPrompt:
        if self.selector is None:
            ids = prompter.prompt(in_order(groups), request.messages)
            shown = in_order(groups)
        else:
            fitter = Fitter(prompter, self.selector, Budget(self.selector.slots, request.copies))
            ids, shown = fitter.fit(request.messages, groups, request.context)
        if not has_grammar:
            return ToolPrompt(ids, shown, None)
        grounding = None
        if shown and prompter.style == PRIMED:
            said = "\n".join([request.context, *(message["content"] for message in request.messages)])
            grounding = Grounding(said, exchanges_of(request.messages)[-1][0]["content"], shown)
        grammar = self.grammar(prompter, request, shown, prompter.open_reasoning)
        return ToolPrompt(ids, shown, grammar, grounding, [m for m in request.messages[:1] if m["role"] == "system"])

    def _groups(self, prompter: ToolPrompter, request: ToolRequest, offered: list[Tool]) -> Groups:
        """For each part of the request that this step may serve, the best tool and its close rivals."""
        if request.named is not None:
            return [offered]
        *earlier, latest = exchanges_of(request.messages)
        asked = latest[0]["content"]
        before = earlier[-1] if len(earlier) > 1 else []
        was_asked_back = bool(before) and before[-1]["content"].rstrip().endswith("?")
        with self._lock:
            found, fits = self.catalogues.choose(offered, asked)
            if before and not fits and (was_asked_back or FOLLOW_UP.match(asked) or request.choice == REQUIRED):
                found, fits = self.catalogues.choose(offered, f"{before[0]['content']} {asked}")
        groups = [[offered[index] for index in group] for group in found]
        called = {call.name for message in latest for call in calls_of(message)}
        waiting = [group for group in groups if not any(tool["name"] in called for tool in group)]

        if prompter.style == PRIMED:  # such a model calls whatever it is shown, so the scores must decide for it
            if request.choice == AUTO and not (fits and waiting):
                return []
            return (waiting or groups)[: 1 if request.is_single else None]
        if request.choice == AUTO and not (fits or called) and self.catalogues.embedder is not None:
            return []
        if called and latest[-1]["role"] == "tool":  # a result may point to a tool that the request did not
            with self._lock:
                (first, *_), is_led_on = self.catalogues.choose(offered, latest[-1]["content"])
            waiting += [[offered[first[0]]]] if is_led_on else []
        return [*waiting, *(group for group in groups if group not in waiting)]

    def grammar(
        self, prompter: ToolPrompter, request: ToolRequest, shown: list[Tool], open_reasoning: str
    ) -> str | None:
        """For the reply to a prompt that shows these tools, and leaves that block of reasoning open, if any."""
        if not shown and request.schema is None:
            return None
        grammar = Grammar(lexicon_of(self.tokenizer, self.ends(prompter)))
        words = ANY_TEXT if request.schema is None else json_reply(grammar, request.schema)
        if shown:
            if prompter.format is None:
                raise ValueError("The chat template writes calls in a way that is not understood. Use --style primed.")
            reply = prompter.format.grammar(
                grammar, shown, request.is_single, words if request.choice == AUTO else None
            )
        return grammar.finish(reply if shown else words, open_reasoning)

    def ends(self, prompter: ToolPrompter) -> list[int]:
        return list(dict.fromkeys([*prompter.ends, *end_tokens(self.model, self.tokenizer)]))

    def processors(self, prompter: ToolPrompter, prompts: Sequence[ToolPrompt]) -> list[LogitsProcessor]:
        """For one call of `generate`, after any others."""
        ends = self.ends(prompter)
        groundings = [prompt.grounding for prompt in prompts]
        processors: list[LogitsProcessor] = []
        if any(prompt.grammar for prompt in prompts):
            processors.append(GrammarLogitsProcessor(lexicon_of(self.tokenizer, ends), [p.grammar for p in prompts]))
        if any(groundings) and prompter.format is not None:
            processors.append(KeepCalling(self.tokenizer, prompter.format, ends, groundings))
        return processors

    def read_reply(
        self, prompter: ToolPrompter, prompt: ToolPrompt, ids: Sequence[int], is_finished: bool
    ) -> ToolReply:
        """`ids` are what the model wrote, without the token that ended it."""
        marked = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        reasoning, text = split_reasoning(prompter.open_reasoning + marked)
        words, calls = prompter.format.parse(text, prompt.shown) if prompter.format and prompt.shown else (text, [])
        calls = prompt.checked(calls)
        words = prompter.guard.special.sub("", words if reasoning is None else words.lstrip())
        return ToolReply(
            calls, words, [tool["name"] for tool in prompt.shown], is_finished, reasoning and reasoning.strip()
        )

    def _opening_of(self, prompter: ToolPrompter, prompt: ToolPrompt) -> list[int]:
        """Another request's prompt, with which this one shares all that is fixed. Unselected tools are part of that."""
        tools = prompt.shown if self.selector is None or not prompt.shown else [ANOTHER_TOOL]
        return prompter.prompt(tools, [*prompt.system, {"role": "user", "content": "~"}])

    @torch.no_grad()
    def answer(
        self, prompter: ToolPrompter, prompts: Sequence[ToolPrompt], max_new_tokens: int, **options: Any
    ) -> list[ToolReply]:
        """The replies to a batch. `options` are `generate`'s."""
        rows = [prompt.ids for prompt in prompts]
        ends = self.ends(prompter)
        processors = LogitsProcessorList([*options.pop("logits_processor", ()), *self.processors(prompter, prompts)])
        stops = {"eos_token_id": ends, "logits_processor": processors}
        states, rests = self._opening.split(self._opening_of(prompter, prompts[0]), rows, options)
        written = continuation_ids(self.model, self.tokenizer, rests, max_new_tokens, states, **options | stops)
        return [
            self.read_reply(prompter, p, ids, len(ids) < max_new_tokens)
            for p, ids in zip(prompts, written, strict=True)
        ]


def has_used_tools(messages: Sequence[Message]) -> bool:
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)
