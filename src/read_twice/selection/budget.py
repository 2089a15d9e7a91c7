"""How a prompt's slots are shared out. Every fraction of them has its name here."""

from read_twice.selection.text import LONGEST_UNIT


class Budget:
    """Limits, in tokens, for a prompt that the model will read `copies` times.

    Attributes:
        slots: for one copy. A prompt of up to this many is read whole.
        prompt: the longest prompt that selection makes. The other slots are for the answer.
        frame: all of that prompt but its passages, as far as there is a choice.
        history: earlier questions and replies.
        last_exchange: the latest of those, which may take more.
        whole_block: a list, an answer or a function that is kept whole.
        question: as much of earlier questions as a follow-up is scored with.
        longest_unit: a longer sentence is cut into pieces.
    """

    def __init__(self, slots: int, copies: int = 1) -> None:
        self.slots = slots = slots // copies
        self.prompt = slots - slots // 5
        self.frame = self.prompt - slots // 6
        self.question = self.whole_block = slots // 3
        self.last_exchange = slots // 2
        self.history = slots // 4
        self.longest_unit = min(LONGEST_UNIT, slots // 8)

    def fits(self, tokens: int) -> bool:
        """Whether a prompt needs no selection."""
        return tokens <= self.slots
