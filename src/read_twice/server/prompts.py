"""Turns a job into ids. Special-token strings in messages stay text, and nothing is left out in silence."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.documents.asking import NEAREST, described
from read_twice.documents.memory import Prompt, Request
from read_twice.documents.reader import Reader
from read_twice.documents.select import Selector
from read_twice.runtime.plan import copies_of_prompt
from read_twice.server.job import Job
from read_twice.server.settings import DEFAULT_MAX_TOKENS, ServerSettings
from read_twice.support.checks import require
from read_twice.text.encoding import TextGuard
from read_twice.text.frame import Exchange
from read_twice.text.messages import Message
from read_twice.text.reasoning import open_block
from read_twice.text.templates import Renderer, UnfitTemplateError
from read_twice.tools.caller import NONE, ToolCaller, ToolPrompt, ToolReply, ToolRequest, has_used_tools
from read_twice.tools.consent import marked_read_only, question_in
from read_twice.tools.prompts import BRIEF, PRIMED, Prompting, ToolPrompter, usual_style

SYSTEM_ROLES = ("system", "developer")
KEPT_CALLERS = 8  # each holds the tools that one client has sent
NO_TEMPLATE = "This model has no chat template. Use /v1/completions, or start the server with --chat-template plain."


@dataclass(frozen=True)
class Prepared:
    """A job's prompt, and how to read the reply.

    Attributes:
        ids: what the model is to read.
        opening: the mark of a block of reasoning that those leave open, if any.
        prompter: that of the tools, if the job has any or a schema.
        tools: which of them are shown, and the grammar.
        document: what documents add: its sources, and any state that the ids continue.
    """

    ids: list[int]
    opening: str = ""
    prompter: ToolPrompter | None = None
    tools: ToolPrompt = field(default_factory=lambda: ToolPrompt([], [], None))
    document: Prompt | None = None


class Prompter:
    """Makes each job's prompt, as the server's settings say."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        selector: Selector | None,
        settings: ServerSettings,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.settings = settings
        self.defaults = settings.variables
        self.guard = TextGuard(tokenizer)
        self.renderer = Renderer(tokenizer)
        self.caller_of = functools.lru_cache(KEPT_CALLERS)(lambda owner: ToolCaller(model, tokenizer, selector))
        self._prompters = functools.lru_cache(maxsize=8)(self._new_prompter)

    def _new_prompter(self, prompting: Prompting, variables: str) -> ToolPrompter:
        return ToolPrompter(self.tokenizer, prompting, json.loads(variables))

    def _tool_prompter(self, job: Job, needs_plain_turns: bool = False) -> ToolPrompter:
        prompting = Prompting(self.settings.style) if self.settings.style else usual_style(self.tokenizer)
        if needs_plain_turns and prompting.style != BRIEF:
            prompting = Prompting(PRIMED)
        known = {name: value for name, value in self.defaults.items() if self.renderer.mentions(name)}
        return self._prompters(prompting, json.dumps(known | job.variables))

    def prepare(self, job: Job, reader: Reader | None) -> Prepared:
        try:
            if isinstance(job.prompt, list):
                size = min(len(self.tokenizer), self.model.get_input_embeddings().num_embeddings)
                require(min(job.prompt) >= 0 and max(job.prompt) < size, f"`prompt` takes token ids below {size:,}.")
                return Prepared(job.prompt)
            if job.prompt is not None:
                return Prepared(self.guard.start_tokens + self.guard.encode(job.prompt))
            if reader is not None and reader.slots is None:
                return self._continuing(job, reader)
            return self._chat(job, reader)
        except UnfitTemplateError as error:
            raise ValueError(f"{error.fault} Start the server with --chat-template {error.choice}.") from None

    def _request(self, job: Job, messages: Sequence[Message]) -> ToolRequest:
        return ToolRequest(
            messages=messages,
            tools=marked_read_only(job.tools, dict.fromkeys(self.settings.read_only, True)),
            choice=job.choice,
            named=job.named,
            is_single=job.is_single,
            shows_all=job.shows_all,
            schema=job.schema,
            copies=copies_of_prompt(self.model, job.options),
            confirms=self.settings.confirms,
        )

    def _chat(self, job: Job, reader: Reader | None) -> Prepared:
        """A step with tools is `Toolbox`'s. Any other chat reads as it would if none had been offered."""
        is_step = bool(job.tools and job.choice != NONE) or has_used_tools(job.messages)
        messages = job.messages
        prompter = self._tool_prompter(job) if is_step or job.schema else None
        document = None
        if is_step and prompter is not None:
            step = self._request(job, list(map(_with_name_in_text, messages)))
            if reader is not None:
                document = reader.prepare(Request(_last_question(messages), copies=step.copies, whole=False))
                step = step._replace(
                    context="\n\n".join(
                        f"{own.context}\n{own.text}".strip() for own in document.sources if document.found
                    )
                )
            if (tools := self.caller_of(job.owner).prepare_if_needed(prompter, step)) is not None:
                return Prepared(tools.ids, prompter.open_reasoning, prompter, tools, document)
        plain = self._plain(job) if reader is None else self._about(reader, job, messages)
        if prompter is None or job.schema is None or plain.tools.settled is not None:
            return plain
        grammar = self.caller_of(job.owner).grammar(prompter, self._request(job, messages), [], plain.opening)
        return replace(plain, prompter=prompter, tools=ToolPrompt(plain.ids, [], grammar, schema=job.schema))

    def _continuing(self, job: Job, reader: Reader) -> Prepared:
        """A state has read the template's start already, so tools can only be shown in the turns after it."""
        if not (job.tools or job.schema or has_used_tools(job.messages)):
            return self._about(reader, job, job.messages)
        prompter = self._tool_prompter(job, needs_plain_turns=True)
        tools = self.caller_of(job.owner).prepare(prompter, self._request(job, job.messages))
        if tools.settled is not None:
            return Prepared([], tools=tools)
        about = self._about(reader, job, prompter.plain_turns(tools.shown, tools.messages))
        return about if about.tools.settled else replace(about, prompter=prompter, tools=tools)

    def _plain(self, job: Job) -> Prepared:
        require(self.tokenizer.chat_template, NO_TEMPLATE)
        self.renderer.require_variables(job.variables)
        messages, variables = self.guard.hide([job.messages, self.defaults | job.variables])
        if "a speaker's `name`" in self.renderer.check(messages, [], variables):
            messages = list(map(_with_name_in_text, messages))
        text = self.renderer.render(messages, [], variables, is_prompt=True)
        return Prepared(self.guard.encode(text), open_block(text))

    def _about(self, reader: Reader, job: Job, messages: Sequence[Message]) -> Prepared:
        require(not job.variables, "A chat about documents takes no `chat_template_kwargs`. Leave them out.")
        system = "\n\n".join(message["content"] for message in messages if message["role"] in SYSTEM_ROLES)
        turns = [_with_name_in_text(message) for message in messages if message["role"] not in SYSTEM_ROLES]
        require(
            [turn["role"] for turn in turns] == ["user", "assistant"] * (len(turns) // 2) + ["user"],
            "A chat about documents has the user and the assistant in turn, and starts and ends with the user.",
        )
        pairs = zip(turns[:-1:2], turns[1::2], strict=True)
        history = [Exchange(asked["content"].strip(), answered["content"]) for asked, answered in pairs]
        copies = copies_of_prompt(self.model, job.options)
        request = Request(_last_question(turns), history, copies=copies, system=system or None, whole=job.whole)
        prompt = reader.prepare(request._replace(answer_tokens=job.options.get("max_new_tokens", DEFAULT_MAX_TOKENS)))
        if prompt.is_declined(job.declines):
            nearest = f"\n{NEAREST}\n{described(prompt.sources)}" if prompt.sources else ""
            declined = ToolReply([], f"{prompt.reason}{nearest}", [])
            return Prepared([], tools=ToolPrompt([], [], None, settled=declined), document=prompt)
        return Prepared(list(prompt.ids), reader.framer.open_reasoning, document=prompt)


def _last_question(messages: Sequence[Message]) -> str:
    question = next((message["content"].strip() for message in reversed(messages) if message["role"] == "user"), "")
    require(question, "The question is empty.")
    return question


def _with_name_in_text(message: Message) -> Message:
    if message["role"] == "tool" or not message.get("name") or not message["content"] or question_in(message):
        return message
    unnamed = {key: value for key, value in message.items() if key != "name"}
    return unnamed | {"content": f"{message['name']}: {message['content']}"}
