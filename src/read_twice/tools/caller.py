"""One step of a conversation with tools: which to show, the prompt, the grammar, and what the reply means."""

import functools
import json
import re
import threading
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from read_twice.configuration.base import RecurrentConfig
from read_twice.documents.answers import continuation_ids, end_tokens
from read_twice.documents.select import Budget, Selector
from read_twice.documents.stored_states import LRUCache, StoredStates
from read_twice.runtime.cache import RecurrentCache
from read_twice.runtime.fingerprint import fingerprint
from read_twice.runtime.plan import copies_of_prompt
from read_twice.support.checks import require
from read_twice.text.encoding import shared_start
from read_twice.text.messages import Message
from read_twice.text.reasoning import split_reasoning
from read_twice.text.tables import require_writable
from read_twice.text.tool_definitions import Schema, Tool, read_tools
from read_twice.tools.call_format import CallFormat, Parsed
from read_twice.tools.calls import Call
from read_twice.tools.catalogue import MAX_TOOLS, Catalogues, Choice, likelihoods
from read_twice.tools.consent import (
    DECLINED,
    LEFT_OUT,
    TOO_LATE,
    Question,
    follows_refusal,
    in_words,
    is_no,
    is_yes,
    only_reads,
    open_question,
    question_in,
    with_answers_joined,
)
from read_twice.tools.fitting import Fitter, Groups, exchanges_of
from read_twice.tools.grammar import ANY_TEXT, REPLY, Grammar, GrammarLogitsProcessor, json_reply, lexicon_of
from read_twice.tools.grounding import Grounding, KeepCalling
from read_twice.tools.prompts import ToolPrompter, calls_of
from read_twice.tools.schemas import enforceable, normalised, parameters_of, violation

SHORTEST_OPENING = 16  # tokens
OPENINGS_BYTES = 2**28  # of the states after them
AUTO = "auto"
REQUIRED = "required"
NONE = "none"
ANOTHER_TOOL = {"name": "_", "description": "", "parameters": {"type": "object", "properties": {}}}
FOLLOW_UP = re.compile(r"\W*(and|also|again|now|same|then|(what|how) about)\b", re.IGNORECASE)
LONGEST_ANSWER = 3  # words, up to which an answer to a question is never taken for a new request


@dataclass(frozen=True)
class ToolReply:
    """What `Toolbox.call` returns.

    Attributes:
        calls: each with its `name` and its `arguments`, which are valid under the tool's schema.
        text: the model's words, in place of calls or before them. Or ours, which show a proposal or ask for a value.
        shown: the names of the tools that the model was shown.
        is_finished: false if `max_new_tokens` cut the reply short. A call that was not finished is left out.
        reasoning: what a model that thinks wrote first, or None.
        proposed: calls that wait for the user. A plain yes as the next message makes exactly these.
    """

    calls: list[Call]
    text: str
    shown: list[str]
    is_finished: bool = True
    reasoning: str | None = None
    proposed: list[Call] = field(default_factory=list)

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
        confirms: whether, on "auto", an untrained model's calls need the user's yes unless they only read.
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
    confirms: bool = True


class ToolPrompt(NamedTuple):
    """What the model is to read, and all that is needed to read its reply.

    Attributes:
        ids: the prompt.
        shown: the tools in it.
        grammar: that holds the reply, if any does.
        messages: the conversation that it was made of.
        schema: what a reply in words is held to.
        grounding: for a model that was not trained to call tools.
        confirms: whether that model's calls may need the user's yes.
        settled: the whole reply, where the user's yes or no leaves nothing for the model to do.
    """

    ids: list[int]
    shown: list[Tool]
    grammar: str | None
    messages: Sequence[Message] = ()
    schema: Schema | None = None
    grounding: Grounding | None = None
    confirms: bool = False
    settled: ToolReply | None = None

    def read(self, form: CallFormat | None, text: str, has_ended: bool, special: re.Pattern[str]) -> ToolReply:
        """What the `text` after any reasoning means. It is an error if it is finished and not valid.

        `special` finds the special tokens, which are no part of words.
        """
        words, calls, is_whole = form.parse(text, self.shown) if form and self.shown else Parsed(text, [])
        if self.schema is not None and (words or (is_whole and not calls) or _is_json(text)):
            words = text
            calls = []
            is_whole = has_ended and _is_json(text)
            if is_whole:
                require_valid(json.loads(text), self.schema, REPLY)
        else:
            words = special.sub("", words)
        require_valid_calls(calls, self.shown)
        reply = ToolReply(calls, words, [tool["name"] for tool in self.shown], has_ended and is_whole)
        if self.grounding is None:
            return reply
        kept: list[Call] = []
        notices = []
        for call in calls:
            if self.grounding.is_echo(call, kept):
                notices.append(LEFT_OUT.format(call=in_words(call)))
            else:
                kept.append(call)
        reply = replace(reply, calls=kept)
        if self.confirms:
            reply = self._with_question(reply, self.grounding)
        return replace(reply, text="\n".join(filter(None, [*notices, reply.text])))

    def _with_question(self, reply: ToolReply, grounding: Grounding) -> ToolReply:
        """Only a call that reads, with values that were given or are mere settings, goes out.

        The user is asked about every other.
        """
        readers = {tool["name"] for tool in self.shown if only_reads(tool)}
        sent = []
        proposed = []
        guessed = []
        needed = []
        for call in reply.calls:
            if missing := grounding.missing(call):
                needed += [(call.name, name) for name in missing]
            elif call.name in readers and all(grounding.is_setting(call, name) for name in grounding.guessed(call)):
                sent.append(call)
            else:
                proposed.append(call)
                guessed += grounding.guessed(call)
        if not (proposed or needed):
            return reply
        words = Question(proposed, list(dict.fromkeys(needed))).words(self.shown, list(dict.fromkeys(guessed)))
        return replace(reply, calls=sent, text=words, proposed=proposed)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


class InvalidReply(ValueError):
    """A model has broken a part of a schema that no grammar held it to."""


def require_valid(value: Any, schema: Schema, owner: str) -> None:
    if fault := violation(value, normalised(schema, owner)):
        raise InvalidReply(
            f"What the model wrote for {owner} is not valid ({fault}). Ask again in other words, or loosen the schema."
        )


def require_valid_calls(calls: Sequence[Call], tools: Sequence[Tool]) -> None:
    for name, arguments in calls:
        tool = next((tool for tool in tools if tool["name"] == name), None)
        if tool is None:
            raise ValueError(f"The call to {name:.80} that the user agreed to has no tool. Offer it in `tools`.")
        require_valid(arguments, parameters_of(tool), name)


def checked_tools(given: Iterable[Any]) -> list[Tool]:
    """Reads the tools, and refuses one that is malformed, or that is `strict` and cannot be enforced."""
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
            require_strict(parameters_of(tool), name)
        else:
            normalised(parameters_of(tool), name)
    return tools


def require_strict(schema: Schema, owner: str) -> None:
    """Refuses what a `strict` schema cannot be held to. Its warnings come when a grammar is made of it."""
    enforceable(schema, owner, is_strict=True, warns=False)


class ToolCaller:
    """Prepares prompts and reads replies for any tools. `Toolbox`, the server and `tools eval` all use one.

    Without a `selector`, every tool is shown.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, selector: Selector | None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.selector = selector
        self._lock = threading.Lock()
        self._openings = LRUCache(OPENINGS_BYTES)
        if selector is not None:
            self.catalogues = Catalogues(tokenizer, selector.vocabulary, selector.embedder)

    def prepare(self, prompter: ToolPrompter, request: ToolRequest, has_grammar: bool = True) -> ToolPrompt:
        prompt = self._prepare(prompter, request, has_grammar, may_skip=False)
        assert prompt is not None
        return prompt

    def prepare_if_needed(self, prompter: ToolPrompter, request: ToolRequest) -> ToolPrompt | None:
        """None for a chat in which no tool has been used and none fits, which is then like any other."""
        return self._prepare(prompter, request, has_grammar=True, may_skip=not has_used_tools(request.messages))

    def _prepare(
        self, prompter: ToolPrompter, request: ToolRequest, has_grammar: bool, may_skip: bool
    ) -> ToolPrompt | None:
        require(request.messages[-1]["role"] != "assistant", "The last message must be the user's, or a tool's result.")
        offered = [] if request.choice == NONE else [t for t in request.tools if request.named in (None, t["name"])]
        if offered and (settled := self._settled(request)):
            return ToolPrompt([], [], None, settled=settled)
        if offered:
            messages = with_answers_joined(request.messages, functools.partial(self._is_new_request, offered))
            request = request._replace(messages=messages)
        groups, spare = self._choose(prompter, request, offered)
        if may_skip and not groups:
            return None
        if self.selector is None:
            ids = prompter.prompt(offered, _with_context(request))
            shown = offered
        else:
            fitter = Fitter(prompter, self.selector, Budget(self.selector.slots, request.copies))
            ids, shown = fitter.fit(request.messages, groups, spare, request.context)
        if not has_grammar:
            return ToolPrompt(ids, shown, None)
        grammar = self.grammar(prompter, request, shown, prompter.open_reasoning)
        prompt = ToolPrompt(ids, shown, grammar, request.messages, request.schema)
        if prompter.is_trained or not shown:
            return prompt
        said = [request.context, *(message["content"] for message in request.messages if not question_in(message))]
        grounding = Grounding("\n".join(said), exchanges_of(request.messages)[-1][0]["content"], shown)
        return prompt._replace(grounding=grounding, confirms=request.confirms and request.choice == AUTO)

    def _settled(self, request: ToolRequest) -> ToolReply | None:
        """The reply to a plain yes to a proposal, or to a no."""
        *earlier, last = request.messages
        if last["role"] != "user":
            return None
        if request.choice == AUTO and follows_refusal(earlier) and is_yes(last["content"]):
            return ToolReply([], TOO_LATE, [])  # a small model would claim to have made the call
        if (question := open_question(earlier)) is None:
            return None
        is_allowed = all(request.named in (None, call.name) for call in question.proposed)
        if question.proposed and is_yes(last["content"]) and is_allowed:
            require_valid_calls(question.proposed, request.tools)
            return ToolReply(question.proposed, "", [])
        is_refusal = is_no(last["content"]) and not self._is_new_request(request.tools, last["content"], question)
        if is_refusal and request.choice == AUTO:
            return ToolReply([], DECLINED.format(tools=" or ".join(question.tools)), [])
        return None

    def _is_new_request(self, tools: Sequence[Tool], answer: str, question: Question) -> bool:
        """Whether the answer to a question asks for another tool instead."""
        if len(answer.split()) <= LONGEST_ANSWER or is_yes(answer):
            return False
        if self.selector is None:
            return not is_no(answer)
        choice = self._pick(tools, answer)
        return choice.fits and choice.ranking[0]["name"] not in question.tools

    def _pick(self, tools: Sequence[Tool], text: str, asks_model: bool = False) -> Choice:
        """A model with an encoder is never asked, since it was not trained to score a prompt's own tokens."""
        judge = functools.partial(likelihoods, self.model, self.catalogues.guard)
        has_encoder = isinstance(self.model.config, RecurrentConfig) and self.model.config.has_encoder
        with self._lock:
            return self.catalogues.choose(tools, text, judge if asks_model and not has_encoder else None)

    def _choose(self, prompter: ToolPrompter, request: ToolRequest, offered: list[Tool]) -> tuple[Groups, list[Tool]]:
        """The tools that this step must show, and those that it shows too as far as there is room.

        The first are the best tool and its close rivals, for each part of the request that this step may serve.
        """
        if self.selector is None or not offered or request.named is not None:
            return [[tool] for tool in offered], []
        budget = Budget(self.selector.slots, request.copies)
        may_all_fit = request.shows_all and len(offered) < budget.slots  # each takes a token at least
        if may_all_fit and len(prompter.prompt(offered, request.messages)) <= budget.prompt:
            return [[tool] for tool in offered], []
        *earlier, latest = exchanges_of(request.messages)
        asked = latest[0]["content"]
        before = earlier[-1] if len(earlier) > 1 else []
        was_asked_back = bool(before) and before[-1]["content"].rstrip().endswith("?") and not is_no(asked)
        choice = self._pick(offered, asked, asks_model=not prompter.is_trained)
        if before and not choice.fits and (was_asked_back or FOLLOW_UP.match(asked) or request.choice == REQUIRED):
            choice = self._pick(offered, f"{before[0]['content']} {asked}", asks_model=not prompter.is_trained)
        called = {call.name for message in latest for call in calls_of(message)}
        waiting = [group for group in choice.groups if not any(tool["name"] in called for tool in group)]

        if not prompter.is_trained:  # such a model calls whatever it is shown, so the scores must decide for it
            if request.choice == AUTO and not (choice.fits and waiting):
                return [], []
            groups = (waiting or choice.groups)[: 1 if request.is_single else None]
            has_had_its_say = self.catalogues.embedder is not None  # on the rivals, all of which it would call
            return [group[:1] for group in groups] if has_had_its_say else groups, []
        if called and latest[-1]["role"] == "tool":  # a result may point to a tool that the request did not
            led_on = self._pick(offered, latest[-1]["content"])
            waiting += [led_on.ranking[:1]] if led_on.fits else []
        return [*waiting, *(group for group in choice.groups if group not in waiting)], choice.ranking

    def grammar(
        self, prompter: ToolPrompter, request: ToolRequest, shown: list[Tool], open_reasoning: str
    ) -> str | None:
        """For the reply to a prompt that shows these tools, and leaves that block of reasoning open, if any."""
        if not shown and request.schema is None:
            return None
        grammar = Grammar(lexicon_of(self.tokenizer, self.ends(prompter)))
        reply = ANY_TEXT if request.schema is None else json_reply(grammar, request.schema)
        if shown:
            words = reply if request.choice == AUTO else None
            reply = prompter.supported_format().grammar(grammar, shown, request.is_single, words)
        return grammar.finish(reply, open_reasoning)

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
        text = text if reasoning is None else text.lstrip()
        reply = prompt.read(prompter.format, text, is_finished, prompter.guard.special)
        return replace(reply, reasoning=reasoning and reasoning.strip())

    def _opening_of(self, prompter: ToolPrompter, prompt: ToolPrompt) -> list[int]:
        """Another request's prompt, with which this one shares all that is fixed. Unselected tools are part of that."""
        tools = prompt.shown if self.selector is None or not prompt.shown else [ANOTHER_TOOL]
        return prompter.prompt(
            tools, [*(m for m in prompt.messages[:1] if m["role"] == "system"), {"role": "user", "content": "~"}]
        )

    def _after_opening(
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
        weights = fingerprint(self.model.get_decoder()).encode()  # so that a changed model reads it again
        with self._lock:
            stored = StoredStates(self.model, (), self._openings)
            state, _ = stored.read(list(opening[:shared]), owner=weights, is_whole=True)
        return [state], [row[shared:] for row in rows]

    @torch.no_grad()
    def write(
        self, prompter: ToolPrompter, prompts: Sequence[ToolPrompt], max_new_tokens: int, **options: Any
    ) -> list[list[int]]:
        """What the model writes after each prompt of a batch, for `read_reply`. `options` are `generate`'s."""
        rows = [prompt.ids for prompt in prompts]
        ends = self.ends(prompter)
        processors = LogitsProcessorList([*options.pop("logits_processor", ()), *self.processors(prompter, prompts)])
        stops = {"eos_token_id": ends, "logits_processor": processors}
        states, rests = self._after_opening(self._opening_of(prompter, prompts[0]), rows, options)
        return continuation_ids(self.model, self.tokenizer, rests, max_new_tokens, states, **options | stops)

    def answer(self, prompter: ToolPrompter, prompt: ToolPrompt, max_new_tokens: int, **options: Any) -> ToolReply:
        if prompt.settled is not None:
            return prompt.settled
        (ids,) = self.write(prompter, [prompt], max_new_tokens, **options)
        return self.read_reply(prompter, prompt, ids, len(ids) < max_new_tokens)


def _with_context(request: ToolRequest) -> Sequence[Message]:
    """The messages, with any passages before the latest request."""
    messages = list(request.messages)
    if request.context:
        last = max(place for place, message in enumerate(messages) if message["role"] == "user")
        messages[last] = messages[last] | {"content": f"{request.context}\n\n{messages[last]['content']}"}
    return messages


def has_used_tools(messages: Sequence[Message]) -> bool:
    return any(message["role"] == "tool" or "tool_calls" in message for message in messages)
