"""Asks the example models for fields of this machine's own records, read once and read twice. Nothing is downloaded."""

from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from read_twice import example_model, jrt_prompt
from read_twice.studies.records.real import KINDS, Question, real_questions

QUESTIONS_PER_KIND = 40
READERS = {  # the model, and how many times its prompt holds the record
    "Based, reading once": ("based", 1),
    "Based, reading twice": ("based", 2),
    "JRT, reading once": ("jrt", 1),
}


def answers_of(name: str, repeats: int, questions: list[Question]) -> list[str]:
    model = AutoModelForCausalLM.from_pretrained(example_model(name))
    tokenizer = AutoTokenizer.from_pretrained(example_model(name))
    records = [asked.record for asked in questions]
    fields = [asked.field for asked in questions]
    inputs = jrt_prompt(tokenizer, records, [f"{f}?" for f in fields], cue=[f"{f}:" for f in fields], repeats=repeats)
    output = model.generate(**inputs, max_new_tokens=41)
    return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


disable_progress_bar()
by_kind = {kind: real_questions(kind, QUESTIONS_PER_KIND) for kind in KINDS}
questions = [asked for own in by_kind.values() for asked in own]
print(f"\n{len(questions)} questions about this machine's {', '.join(kind for kind in KINDS if by_kind[kind])}.")
print("Each model has 0.6M parameters and a state of 75 kB, and has seen only invented records. The first question:\n")
first = questions[0]
print(*(f"    {line[:100]}" for line in first.record.splitlines()), f"    {first.field}?\n", sep="\n")
for title, (name, repeats) in READERS.items():
    answers = answers_of(name, repeats, questions)
    right = sum(answer == asked.answer for answer, asked in zip(answers, questions, strict=True))
    print(f"{title:<22}{right / len(questions):>4.0%} exact. To that one: {answers[0][:50]!r}", flush=True)
