"""`Toolbox`: a request picks its tools from any number, and a grammar holds the model's calls to their schemas."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from read_twice.documents.answers import require_room
from read_twice.documents.embedder import EmbedderSource
from read_twice.documents.index import selector_for
from read_twice.runtime.plan import copies_of_prompt
from read_twice.support.checks import require, require_integer
from read_twice.text.messages import read_messages
from read_twice.text.tables import require_writable
from read_twice.tools.caller import AUTO, NONE, REQUIRED, ToolCaller, ToolReply, ToolRequest, checked_tools
from read_twice.tools.prompts import ToolPrompter, usual_style


class Toolbox:
    """Has any causal model call tools, of which there may be hundreds. Threads may share one.

    With slots, each request is scored against all the tools, and the model is shown only those that score near the
    best. A grammar then holds its calls to their schemas, in the format of its own chat template or else in ours.

    Args:
        model: any causal language model, or a PEFT model around one.
        tokenizer: the model's tokenizer. One that `read-twice tools sft` saved says how its model was shown tools.
        tools: OpenAI's definitions, MCP's, or typed Python functions. It never runs them.
        slots: the most tokens that the model reads for one step. By default a converted model's own. Without any, it
            is shown every tool.
        embedder: a sentence-transformers model that picks beside BM25. It knows far better when no tool fits, but
            also turns away some requests that one does.
        chat_template_kwargs: variables of the chat template. Thinking is off unless they turn it on.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        tools: Iterable[Any],
        *,
        slots: int | None = None,
        embedder: EmbedderSource | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        require(not isinstance(tools, str | Mapping), "`tools` must be a list.")
        self._tools = checked_tools(tools)
        require(self._tools, "`tools` is empty; give at least one.")
        self._prompter = ToolPrompter(tokenizer, usual_style(tokenizer), chat_template_kwargs)
        self._caller = ToolCaller(model, tokenizer, selector_for(model, tokenizer, slots, embedder))

    def call(
        self,
        request: str | Sequence[Mapping[str, Any]],
        *,
        tool_choice: str = AUTO,
        parallel: bool = True,
        show_all: bool = False,
        max_new_tokens: int = 256,
        **options: Any,
    ) -> ToolReply:
        """One step: the model's calls, or its words. Decoding is greedy unless `options` say otherwise.

        Args:
            request: the user's words, or a conversation in OpenAI's form that ends with those or with a tool's result.
            tool_choice: "auto", "required", "none", or the name of the tool to call.
            parallel: whether a reply may hold several calls. Turn it off where one needs another's result.
            show_all: whether to show every tool, as long as they all fit the slots.
            max_new_tokens: the longest reply.
            **options: for `generate`, such as `do_sample`.

        Returns:
            The calls, any words, and which tools were shown.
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
        step = ToolRequest(messages, self._tools, choice, named, bool(named) or not parallel, show_all, copies=copies)
        prompt = self._caller.prepare(self._prompter, step)
        require_room(self._caller.model, len(prompt.ids) + max_new_tokens, "Give `slots`, or lower `max_new_tokens`.")
        return self._caller.answer(self._prompter, [prompt], max_new_tokens, **options)[0]
