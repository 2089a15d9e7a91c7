"""Random schemas and random logits: every reply that is returned as finished must be valid, as jsonschema judges."""

import argparse
import json
import random
import re
import warnings
from collections import Counter
from pathlib import Path

import jsonschema
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from read_twice.text.reasoning import split_reasoning
from read_twice.tools.caller import InvalidReply, ToolPrompt
from read_twice.tools.grammar import Grammar, GrammarLogitsProcessor, json_reply, lexicon_of
from read_twice.tools.prompts import PAPER, PRIMED, TEMPLATE, Prompting, ToolPrompter

TEMPLATES = (  # one of each notation
    "qwen3", "qwen3_5_nothink", "nemotron_3_nano", "qwen3_coder_v2", "lfm2_v2", "gemma4", "mistral_nemo",
    "glm5_training", "deepseekv4_1_flash", "gptoss", "olmo3_instruct",
)  # fmt: skip
BAR = "\N{FULLWIDTH VERTICAL LINE}"
MARKS = re.compile(  # what the tokenizers of TRL's templates have as tokens of their own
    rf"<\|[\w/\"]+\|?>|<\w+\|>|<{BAR}(?!DSML)[^<>{BAR}]+{BAR}>|{BAR}DSML{BAR}|\[/?[A-Z_]{{4,}}\]"
    r"|</?(?:think|tool_call|arg_key|arg_value|assistant|function_calls)>"
)
WORDS = ("a", "north", "4410", "None", "true", "São", "it's", 'say "hi"', "a\nb", "<|eos|>", "", "x y")
KEYS = ("a", "ab", "name", "type", "items", "max-size", "é", "pattern")
PATTERNS = (r"^[a-c]{2,3}$", r"\d", r"^(?!a)[a-c]+$", r"^x|y$", r"^(a|b)\1$", r"^\w+@\w+$")
LONGEST = 400  # tokens of a reply


def tokenizer_for(template: str | None) -> PreTrainedTokenizerFast:
    """A token for each byte, and for each of the template's marks."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|bos|>", "<|eos|>", *sorted(set(MARKS.findall(template or "")))])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|eos|>", chat_template=template
    )


def trl_templates() -> dict[str, str]:
    import trl

    paths = sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))
    return {path.stem: path.read_text("utf-8") for path in paths}


def some(rng: random.Random, **choices: list) -> dict:
    return {keyword: rng.choice(values) for keyword, values in choices.items() if rng.random() < 0.25}


def random_value(rng: random.Random, depth: int) -> dict:
    kinds = ["string", "string", "integer", "number", "boolean", "enum", "const", "types", "any"]
    kind = rng.choice(kinds + ["array", "tuple", "object", "union", "nullable", "reference", "both"] * (depth > 0))
    inner = [random_value(rng, depth - 1) for _ in range(2)] if depth > 0 else []
    formats = ["date", "time", "uuid", "email", "ipv4", "path"]
    match kind:
        case "string":
            return {"type": kind} | some(rng, minLength=[1, 3], maxLength=[3, 40], pattern=PATTERNS, format=formats)
        case "integer" | "number":
            return {"type": kind} | some(rng, minimum=[-5, 0], exclusiveMaximum=[7, 100.5], multipleOf=[2, 0.5, 999983])
        case "enum":
            return {"enum": rng.sample([*WORDS, 1, 2.5, None, True, [1], {"a": "b"}], 3)}
        case "const":
            return {"const": rng.choice(WORDS)}
        case "types":
            return {"type": rng.sample(["string", "integer", "null", "boolean", "array"], 2)}
        case "array":
            return {"type": kind, "items": inner[0]} | some(rng, minItems=[1, 2], maxItems=[2, 3], uniqueItems=[True])
        case "tuple":
            return {"type": "array", "prefixItems": inner, "items": False} | some(rng, minItems=[2])
        case "object":
            return random_object(rng, depth - 1)
        case "union":
            return {rng.choice(["anyOf", "oneOf"]): inner}
        case "nullable":
            return {"anyOf": [inner[0], {"type": "null"}]}
        case "reference":
            return {"$ref": rng.choice(["#/$defs/Part", "#/$defs/Part", "#"])}
        case "both":
            return {"allOf": [inner[0], some(rng, maxLength=[5], minimum=[1], **{"not": [{"const": "a"}]})]}
    return {"type": kind} if kind == "boolean" else {}


def random_object(rng: random.Random, depth: int) -> dict:
    properties = {key: random_value(rng, depth) for key in rng.sample(KEYS, rng.randint(1, 3))}
    required = [key for key in properties if rng.random() < 0.7]
    others = [True, False, {"type": "integer"}]
    more = some(rng, additionalProperties=others)
    if rng.random() < 0.2:
        more |= some(rng, minProperties=[2], propertyNames=[{"maxLength": 8}], patternProperties=[{"^x": {}}])
    return {"type": "object", "properties": properties, "required": required} | more


def random_schema(rng: random.Random) -> dict:
    part = rng.choice([random_object, random_value])(rng, 0)
    return random_object(rng, 2) | {"$defs": {"Part": part}}


def random_reply(prompter: ToolPrompter, grammar: str, rng: random.Random) -> tuple[str, bool]:
    """What random logits write, and whether they ended it. More and more, they lean to whatever ends a value."""
    tokenizer = prompter.tokenizer
    processor = GrammarLogitsProcessor(lexicon_of(tokenizer, prompter.ends), [grammar])
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    form = prompter.format.arguments
    ending = prompter.guard.encode(form.quote[1] + form.end)
    closers = [*prompter.ends, *prompter.guard.encode("\"'}]),@")]
    marks = list(tokenizer.added_tokens_decoder)
    ids = [0]
    script: list[int] = []
    for step in range(LONGEST):
        scores = torch.randn(1, len(tokenizer), generator=generator)
        scores[0, marks] -= 2  # or most replies would be reasoning that never ends
        scores[0, closers] += min(1 + step / 40, 3)
        script = script or (list(ending) if rng.random() < 0.2 else [])
        scores[0, script[:1]] += 10
        token = int(processor(torch.tensor([ids]), scores).argmax())
        script = script[1:] if [token] == script[:1] else []
        if token in prompter.ends:
            return tokenizer.decode(ids[1:]), True
        ids.append(token)
    return tokenizer.decode(ids[1:]), False


def trial(seed: int, prompter: ToolPrompter, is_call: bool) -> tuple[str, str]:
    """What became of one random schema, as a tool's or as the reply's, and the details."""
    rng = random.Random(seed)
    schema = random_schema(rng)
    tools = [{"name": "f", "parameters": schema}] if is_call else []
    grammar = Grammar(lexicon_of(prompter.tokenizer, prompter.ends))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            rule = prompter.format.grammar(grammar, tools, True, None) if is_call else json_reply(grammar, schema)
        except ValueError as error:
            return "refused beforehand", str(error)
    text = ""
    try:
        text, has_ended = random_reply(prompter, grammar.finish(rule), rng)
        prompt = ToolPrompt([], tools, None, schema=None if is_call else schema)
        answer = split_reasoning(text)[1].lstrip()
        reply = prompt.read(prompter.format, answer, has_ended, prompter.guard.special)
    except InvalidReply as error:
        return "failed its check" + (", as warned" if said else ""), f"{error} {text!r} {schema}"
    except ValueError as error:
        return "the grammar failed", f"{error} {schema}"
    if not reply.is_finished:
        return "not read back" if has_ended else "cut short", f"{text!r} {schema}"
    values = [call.arguments for call in reply.calls] if is_call else [json.loads(reply.text)]
    judge = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker(["date", "uuid", "ipv4"]))
    is_valid = len(values) == 1 and judge.is_valid(json.loads(json.dumps(values[0], allow_nan=False)))
    return "valid" if is_valid else "INVALID", f"{text!r} {schema}"


def prompters() -> dict[str, ToolPrompter]:
    templates = trl_templates()
    found = {name: ToolPrompter(tokenizer_for(templates[name]), Prompting(TEMPLATE)) for name in TEMPLATES}
    return found | {style: ToolPrompter(tokenizer_for(None), Prompting(style)) for style in (PRIMED, PAPER)}


def fuzz(seeds: range) -> list[tuple[int, str, str, str]]:
    """For each seed, its notation, its outcome and the details. The notations take turns, with JSON replies."""
    by_name = prompters()
    names = [*by_name, "JSON", "JSON"]
    chosen = ((seed, names[seed % len(names)]) for seed in seeds)
    return [(seed, name, *trial(seed, by_name.get(name, by_name[PRIMED]), name in by_name)) for seed, name in chosen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemas", type=int, default=2000, help="default: 2000")
    parser.add_argument("--first-seed", type=int, default=0, help="default: 0")
    args = parser.parse_args()
    results = fuzz(range(args.first_seed, args.first_seed + args.schemas))
    for seed, name, verdict, details in results:
        if verdict != "valid":
            print(f"{verdict}: seed {seed}, {name}: {details}")
    print(*(f"{verdict}: {count}" for verdict, count in Counter(row[2] for row in results).most_common()), sep="\n")


if __name__ == "__main__":
    main()
