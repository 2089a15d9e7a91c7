"""Shows tools and a request to a model, alike in training and evaluation."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from read_twice.prompting.prompt import jrt_prompt, left_padded
from read_twice.studies.tools.bfcl import Tool
from read_twice.studies.tools.own_template import own_template

TEMPLATE = "template"  # the style of the model's own chat template
STYLES = ("json", "compact", TEMPLATE)
INSTRUCTION = "Reply only with calls to these functions, as [name(parameter=value), ...], or with [] if none fits."
TYPE_NAMES = {  # other data sets' names for BFCL's types
    "str": "string", "int": "integer", "number": "float", "bool": "boolean", "list": "array", "object": "dict",
}  # fmt: skip
SCHEMA_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}  # JSON Schema's, for BFCL's


def type_name(given: Any) -> str:
    """BFCL's name for a type of JSON Schema, or for one in Python's words, such as `List[int], optional`."""
    name = str(given[0] if isinstance(given, list) and given else given or "any").lower().split("[")[0].split(",")[0]
    return TYPE_NAMES.get(name, name)


def _with_type_names(schema: Any, renamed: Mapping[str, str]) -> Any:
    """With BFCL's names for types, or what `renamed` has for those."""
    if not isinstance(schema, dict):
        return schema
    changed = {"type": renamed.get(kind := type_name(schema["type"]), kind)} if "type" in schema else {}
    inner: dict[str, Any] = {"items": _with_type_names(schema["items"], renamed)} if "items" in schema else {}
    if isinstance(schema.get("properties"), dict):
        inner["properties"] = {name: _with_type_names(item, renamed) for name, item in schema["properties"].items()}
    return schema | changed | inner


def as_json_schema(tool: Tool) -> Tool:
    """As chat templates take it."""
    parameters = _with_type_names(tool["parameters"], SCHEMA_TYPES)
    return {"name": tool["name"], "description": tool.get("description", ""), "parameters": parameters}


def describe(tool: Tool, style: str) -> str:
    """The whole schema as JSON, or one line without the parameters' descriptions: `f(a: integer, b?: string) Text.`"""
    parameters = _with_type_names(tool["parameters"], {})
    if style != "compact":
        shown = {"name": tool["name"], "description": tool.get("description", ""), "parameters": parameters}
        return json.dumps(shown, ensure_ascii=False)
    listed = (
        f"{name}{'' if name in parameters.get('required', ()) else '?'}: {item.get('type', 'any')}"
        for name, item in parameters["properties"].items()
    )
    return " ".join([f"{tool['name']}({', '.join(listed)})", *tool.get("description", "").split()])


@dataclass(frozen=True)
class Prompting:
    style: str = "json"
    repeats: int = 1

    def encode(
        self, tokenizer: PreTrainedTokenizerBase, pools: Sequence[Sequence[Tool]], requests: Sequence[str]
    ) -> Any:
        """Outside a model's own template, the tools are the context of a JRT prompt, and the request its question."""
        if self.style == TEMPLATE:
            template, shown = own_template(tokenizer), ([*map(as_json_schema, pool)] for pool in pools)
            rows = [template.prompt(*asked, self.repeats) for asked in zip(shown, requests, strict=True)]
            return left_padded(tokenizer, rows)
        contexts = ["\n".join([INSTRUCTION, *(describe(tool, self.style) for tool in pool)]) for pool in pools]
        return jrt_prompt(
            tokenizer, contexts, requests, self.repeats, cue=None if tokenizer.chat_template else "Calls:"
        )
