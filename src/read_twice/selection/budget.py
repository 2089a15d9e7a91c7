"""How a prompt's slots are shared out. Every fraction of them has its name here."""

from read_twice.selection.text import LONGEST_UNIT

LEAST_SLOTS = 32  # for one copy of a repeated prompt


class Budget:
    """Limits, in tokens, for a prompt that the model will read `copies` times.

    Attributes:
        slots: for one copy. A prompt of up to this many is read whole.
        prompt: the longest prompt that selection makes. The other slots are for the answer.
        frame: all of that prompt but its passages, as far as there is a choice.
        history: earlier questions and replies.
        last_exchange: the latest of those, which may take more.
        whole_block: a list, an answer or a function that is kept whole.
        question: a message that is taken whole as the question.
        message_end: what is kept of either end of a longer message, where that end asks.
        instruction: a first paragraph that is kept though it does not ask.
        whole_part: a system message, or the start of a reply, that is always kept whole.
        cut_part: what is kept of one that is too long.
        longest_unit: a longer sentence is cut into pieces.
    """

    def __init__(self, slots: int, copies: int = 1) -> None:
        self.slots = slots = slots // copies
        self.prompt = slots - slots // 5
        self.frame = self.prompt - slots // 6
        self.question = self.whole_block = slots // 3
        self.last_exchange = slots // 2
        self.history = self.message_end = self.whole_part = slots // 4
        self.instruction = slots // 6
        self.cut_part = slots // 8
        self.longest_unit = min(LONGEST_UNIT, slots // 8)

    def fits(self, tokens: int) -> bool:
        """Whether a prompt needs no selection. Whatever `select` makes fits, so nothing is ever selected twice."""
        return tokens <= self.slots
