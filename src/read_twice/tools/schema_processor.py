"""`SchemaLogitsProcessor`: the grammars of `Toolbox` and the server, for plain `generate`."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from read_twice.support.checks import require
from read_twice.text.reasoning import open_block, split_reasoning
from read_twice.text.tables import require_writable
from read_twice.tools.caller import ToolPrompt, checked_tools
from read_twice.tools.calls import Call
from read_twice.tools.grammar import ANY_TEXT, Grammar, GrammarLogitsProcessor, json_reply, lexicon_of
from read_twice.tools.prompts import ToolPrompter, usual_style

PROMPT_END = 16  # tokens, in which a template may have opened a block of reasoning


class SchemaLogitsProcessor(LogitsProcessor):
    """Holds a reply to a JSON Schema, or to valid calls of some tools. Make one for each call of `generate`.

    Calls are in the format of the model's chat template, or the one that it was tuned in, or else `[f(a=1)]`. It sends
    no call, and so proposes none. A reply that breaks a keyword which no grammar can enforce is a ValueError.

    Args:
        tokenizer: the model's tokenizer.
        schema: a JSON Schema or a pydantic class, for a reply that is one JSON value.
        tools: as in `Toolbox`. The prompt must show them.
        required: whether the reply must call a tool. Otherwise it may be words, or with `schema` that JSON.
        parallel: whether it may hold several calls.
    """

    _may_be_skipped = True

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        schema: Mapping[str, Any] | type | None = None,
        *,
        tools: Iterable[Any] = (),
        required: bool = True,
        parallel: bool = True,
    ) -> None:
        self._tools = checked_tools(tools)
        self._prompter = ToolPrompter(tokenizer, usual_style(tokenizer))
        require(schema is not None or self._tools, "Give a `schema`, or `tools`.")
        require(not (schema is not None and self._tools and required), "With both, pass `required=False`.")
        self._tokenizer = tokenizer
        self._grammar = Grammar(lexicon_of(tokenizer, self._prompter.ends))
        described: Any = getattr(schema, "model_json_schema", lambda: schema)()
        require_writable(described)
        self._reading = ToolPrompt([], self._tools, None, schema=described)
        self._reply = ANY_TEXT if schema is None else json_reply(self._grammar, described)
        if self._tools:
            form = self._prompter.supported_format()
            self._reply = form.grammar(self._grammar, self._tools, not parallel, None if required else self._reply)
        self._inner: GrammarLogitsProcessor | None = None
        self._prompts: Tensor | None = None
        self._openings: list[str] = []  # of a block of reasoning, in each prompt

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Rules out every next token that would make the reply invalid.

        Args:
            input_ids: [rows, length], the prompts and what was written since.
            scores: [rows, vocabulary], of the next token.

        Returns:
            A copy of `scores`, with -inf for those tokens.
        """
        self._allowed_tokens(input_ids, scores.shape[1])
        return self._for(input_ids)(input_ids, scores)

    def _allowed_tokens(self, input_ids: Tensor, size: int) -> Tensor:
        inner = self._for(input_ids)
        allowed = inner._allowed_tokens(input_ids, size)
        ends = list(self._grammar.lexicon.ends)
        for row in allowed[:, ends].any(1).nonzero().flatten().tolist():
            written = input_ids[row, inner.prompt_length :].tolist()
            can_only_end = allowed[row].count_nonzero() == allowed[row, ends].count_nonzero()
            if can_only_end and inner.follows(written):  # so this is the last chance to check it
                opening = self._openings[row * len(self._openings) // len(allowed)]
                self.calls(opening + self._tokenizer.decode(written, clean_up_tokenization_spaces=False))
        return allowed

    def _for(self, input_ids: Tensor) -> GrammarLogitsProcessor:
        if self._inner is None or self._prompts is None:
            endings = self._tokenizer.batch_decode(input_ids[:, -PROMPT_END:])
            self._openings = [open_block(ending) for ending in endings]
            grammars = [self._grammar.finish(self._reply, opening) for opening in self._openings]
            self._inner = GrammarLogitsProcessor(self._grammar.lexicon, grammars)
            self._prompts = input_ids
        is_same_call = input_ids[:, : self._prompts.shape[1]].equal(self._prompts)
        require(is_same_call, "This processor has served another prompt. Make a new one for each call of `generate`.")
        return self._inner

    def calls(self, reply: str) -> list[Call]:
        """The calls that a reply has finished. It is a ValueError if one is not valid.

        Args:
            reply: the new tokens, decoded with their special tokens.
        """
        text = split_reasoning(reply)[1].lstrip()
        return self._reading.read(self._prompter.format, text, True, self._prompter.guard.special).calls
