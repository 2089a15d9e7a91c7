"""`Toolbox`: a request picks its tools from any number, and a grammar holds the model's calls to their schemas."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.documents.answers import require_room
from read_twice.documents.embedder import AUTO_EMBEDDER, EmbedderSource
from read_twice.documents.index import selector_for
from read_twice.runtime.plan import copies_of_prompt
from read_twice.support.checks import require, require_integer
from read_twice.text.messages import read_messages
from read_twice.text.tables import require_writable
from read_twice.tools.caller import AUTO, NONE, REQUIRED, ToolCaller, ToolReply, ToolRequest, checked_tools
from read_twice.tools.consent import marked_read_only
from read_twice.tools.prompts import STYLES, Prompting, ToolPrompter, usual_style


class Toolbox:
    """Has any causal model call tools, of which there may be hundreds. Threads may share one.

    A grammar holds its calls to their schemas, in the format of its own chat template or else in ours. A model that was
    trained to call tools is shown all that fit the slots, best first, and decides for itself. Any other is shown those
    that score near the best, and only its calls that read go out at once. The rest are proposed to the user.

    Args:
        model: any causal language model, or a PEFT model around one.
        tokenizer: the model's tokenizer. One that `read-twice tools sft` saved says how its model was shown tools.
        tools: OpenAI's definitions, MCP's, or typed Python functions. It never runs them.
        slots: the most tokens that the model reads for one step. By default a converted model's own. Without any, it
            is shown every tool.
        embedder: a sentence-transformers model that picks beside BM25, by default all-MiniLM-L6-v2. None leaves it out.
        read_only: the names of tools that only read, or for each of some names whether it does. For other tools,
            MCP's `readOnlyHint` says so, or else a verb such as `get` at the start of the name.
        style: how the tools are shown. By default as the model was tuned, or else by its template, or else "primed".
        chat_template_kwargs: variables of the chat template. Thinking is off unless they turn it on.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        tools: Iterable[Any],
        *,
        slots: int | None = None,
        embedder: EmbedderSource | None = AUTO_EMBEDDER,
        read_only: Iterable[str] | Mapping[str, bool] = (),
        style: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        require(not isinstance(tools, str | Mapping), "`tools` must be a list.")
        given = checked_tools(tools)
        require(given, "`tools` is empty; give at least one.")
        require(not isinstance(read_only, str), "`read_only` must be a list of names.")
        hints = dict(read_only) if isinstance(read_only, Mapping) else dict.fromkeys(read_only, True)
        for name in hints.keys() - {tool["name"] for tool in given}:
            raise ValueError(f"`read_only` has {name!r:.80}, which is not the name of a tool.")
        require(style in (None, *STYLES), f"`style` must be one of {', '.join(STYLES)}, not {style!r:.40}.")
        self._tools = marked_read_only(given, hints)
        prompting = Prompting(style) if style else usual_style(tokenizer)
        self._prompter = ToolPrompter(tokenizer, prompting, chat_template_kwargs)
        self._prompter.supported_format()
        self._caller = ToolCaller(model, tokenizer, selector_for(model, tokenizer, slots, embedder))

    def call(
        self,
        request: str | Sequence[Mapping[str, Any]],
        *,
        tool_choice: str = AUTO,
        parallel: bool = True,
        show_all: bool = False,
        confirm: bool = True,
        max_new_tokens: int = 256,
        **options: Any,
    ) -> ToolReply:
        """One step: the model's calls, or its words. Decoding is greedy unless `options` say otherwise.

        Args:
            request: the user's words, or a conversation in OpenAI's form that ends with those or with a tool's result.
            tool_choice: "auto", "required", "none", or the name of the tool to call.
            parallel: whether a reply may hold several calls. Turn it off where one needs another's result.
            show_all: whether to show every tool, as long as they all fit the slots.
            confirm: if false, an untrained model's calls go out as it wrote them, as they do when one is required.
            max_new_tokens: the longest reply.
            **options: for `generate`, such as `do_sample`.

        Returns:
            The calls, those that are proposed, any words, and which tools were shown.
        """
        require_integer("max_new_tokens", max_new_tokens)
        require(options.get("num_return_sequences", 1) == 1, "`call` gives one reply; drop `num_return_sequences`.")
        named = None if tool_choice in (AUTO, REQUIRED, NONE) else tool_choice
        require(
            named is None or any(tool["name"] == named for tool in self._tools),
            f'`tool_choice` must be "auto", "required", "none" or the name of a tool, not {tool_choice!r:.60}.',
        )
        given = [{"role": "user", "content": request}] if isinstance(request, str) else list(request)
        messages = read_messages([m.model_dump() if hasattr(m, "model_dump") else m for m in given], "request")
        require_writable(messages)
        choice = REQUIRED if named else tool_choice
        copies = copies_of_prompt(self._caller.model, options)
        is_single = bool(named) or not parallel
        step = ToolRequest(messages, self._tools, choice, named, is_single, show_all, copies=copies, confirms=confirm)
        prompt = self._caller.prepare(self._prompter, step)
        require_room(self._caller.model, len(prompt.ids) + max_new_tokens, "Give `slots`, or lower `max_new_tokens`.")
        return self._caller.answer(self._prompter, prompt, max_new_tokens, **options)
