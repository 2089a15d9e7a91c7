"""Fits a conversation with tools into the slots. What matters least goes first."""

import bisect
import warnings
from collections.abc import Callable, Sequence

from read_twice.documents.corpus import Corpus, SplitText
from read_twice.documents.outline import split_units
from read_twice.documents.select import Budget, Frame, Selector, select
from read_twice.support.checks import require
from read_twice.text.messages import Message
from read_twice.text.tool_definitions import Tool
from read_twice.tools.prompts import ToolPrompter

Groups = list[list[Tool]]  # for each part of a request, its best tool and then any close rivals
LEAST_EXCERPT = 96  # tokens
SHORTEST = 8  # tokens of a tool, or of a step


class NoRoom(ValueError):
    """What must be shown does not fit the slots."""


class Fitter:
    """It gives up old exchanges, rivals, the example, later parts' tools, and earlier steps, in that order.

    A result that is still too long is a document, of which the request picks passages. The request is never cut.
    """

    def __init__(self, prompter: ToolPrompter, selector: Selector, budget: Budget) -> None:
        self.prompter = prompter
        self.selector = selector
        self.budget = budget

    def fit(
        self, messages: Sequence[Message], groups: Groups, spare: Sequence[Tool], context: str
    ) -> tuple[list[int], list[Tool]]:
        """The prompt, and the tools that it shows. The first of the `spare` tools fill any room that is left.

        `context` stands before the latest request.
        """
        system, *earlier, latest = exchanges_of(messages)
        most = max(2, self.budget.slots // SHORTEST)  # more tools or steps never fit, and each try renders them all
        if groups[most:]:
            warnings.warn(f"The slots have no room to show {groups[most][0]['name']} too.", stacklevel=2)
        groups = [list(group[:most]) for group in groups[:most]]
        budget = self.budget
        question = latest[0]["content"]
        if context:
            latest[0] = latest[0] | {"content": f"{context}\n\n{question}"}

        def rendered(has_example: bool, history: Sequence[list[Message]] = (), more: int = 0) -> list[int]:
            chat = [message for part in (system, *history, latest) for message in part]
            return self.prompter.prompt([*in_order(groups), *spare[:more]], chat, has_example)

        while len(ids := rendered(True)) > budget.prompt and any(group[1:] for group in groups):
            max(groups, key=len).pop()
        has_example = budget.fits(len(ids))
        while not budget.fits(len(ids := rendered(has_example))):
            steps = _steps(latest)
            if len(groups) > 1:
                warnings.warn(f"The slots have no room to show {groups.pop()[0]['name']} too.", stacklevel=2)
            elif len(steps) > 2:
                warnings.warn("The slots have no room for an earlier call and its result.", stacklevel=2)
                later = steps[2:][-most:]
                latest = [message for step in (steps[0], *later) for message in step]
            elif shorter := self._with_an_excerpt(latest, question, excess=len(ids) - budget.prompt):
                latest = shorter
            else:
                tool = f" and the tool {groups[0][0]['name']}" if groups else ""
                raise NoRoom(
                    f"The instructions, the request, the latest results{tool} take {len(ids):,} tokens, and there are "
                    f"{budget.slots:,} slots. Shorten them, or use more --slots."
                )
        history: list[list[Message]] = []
        for count in range(1, len(earlier) + 1):
            if len(rendered(has_example, earlier[-count:])) > budget.prompt:
                unread = len(earlier) - count + 1
                warnings.warn(f"The slots have no room for the first {unread} of the user's messages.", stacklevel=2)
                break
            history = earlier[-count:]
        needed = in_order(groups)
        spare = [tool for tool in spare if tool not in needed]
        more = _most(len(spare), lambda count: len(rendered(has_example, history, count)) <= budget.prompt)
        return rendered(has_example, history, more), [*needed, *spare[:more]]

    def _with_an_excerpt(self, exchange: list[Message], question: str, excess: int) -> list[Message] | None:
        """The exchange with only some passages of its longest result, or None if that is too short to have passages."""
        guard = self.prompter.guard
        results = {
            n: guard.plain(message["content"]) for n, message in enumerate(exchange) if message["role"] == "tool"
        }
        place = max(results, key=lambda n: len(results[n]), default=None)
        if place is None or len(ids := results[place]) <= LEAST_EXCERPT:
            return None

        room = Budget(max(len(ids) - excess, LEAST_EXCERPT))
        tokens = self.selector.vocabulary.describe(ids)
        corpus = Corpus(self.selector.vocabulary)
        corpus.add([SplitText(ids, tokens, split_units(tokens, range(len(ids)), room.longest_unit))])
        frame = Frame(before=[], after=[], separator=self.selector.separator, queries=[guard.plain(question or "?")])
        (selection,) = select([frame], corpus, self.selector.scorer, room)
        text = "\n".join(self.prompter.tokenizer.decode(corpus.ids_of(span)).strip() for span in selection.shown)
        if len(guard.plain(text)) >= len(ids):
            return None
        warnings.warn("A tool's result does not fit the slots, so the model read only passages of it.", stacklevel=2)
        return [message | {"content": text} if n == place else message for n, message in enumerate(exchange)]


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `limit` that fits. None above twice that is tried, since long prompts are slow."""
    bound = 1
    while bound <= limit and fits(bound):
        bound *= 2
    tried = range(bound // 2 + 1, min(bound, limit + 1))
    return bound // 2 + bisect.bisect(tried, False, key=lambda count: not fits(count))


def exchanges_of(messages: Sequence[Message]) -> list[list[Message]]:
    """The system messages, and then each user's message with all that followed it."""
    exchanges: list[list[Message]] = [[]]
    for message in messages:
        if message["role"] in ("system", "developer"):
            exchanges[0].append(message)
        elif message["role"] == "user" or len(exchanges) == 1:
            exchanges.append([message])
        else:
            exchanges[-1].append(message)
    require(exchanges[1:], "The conversation has no request. Add a message of the user's.")
    return exchanges


def _steps(exchange: list[Message]) -> list[list[Message]]:
    """The request, and then each reply with its results."""
    steps = [exchange[:1]]
    for message in exchange[1:]:
        if message["role"] == "assistant":
            steps.append([])
        steps[-1].append(message)
    return steps


def in_order(groups: Sequence[Sequence[Tool]]) -> list[Tool]:
    return list({tool["name"]: tool for group in groups for tool in group}.values())
