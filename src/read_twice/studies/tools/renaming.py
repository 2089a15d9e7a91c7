"""Gives tools new names, which a model can get right only by reading its pool."""

import random
from collections.abc import Container

from read_twice.studies.tools.bfcl import Tool
from read_twice.studies.tools.calls import Call, is_writable
from read_twice.studies.tools.pools import words


def new_name(tool: Tool, rng: random.Random, taken: Container[str] = ()) -> str:
    """Two to four words of its name and description, as snake_case, dotted.snake_case or camelCase."""
    known = [word for word in words(f"{tool['name']} {tool.get('description', '')}") if len(word) > 2]
    known = list(dict.fromkeys(known))
    if len(known) < 2:
        return tool["name"]
    first, *rest = rng.sample(known, min(len(known), rng.randint(2, 4)))
    snake = "_".join(rest)
    name = rng.choice([f"{first}_{snake}", f"{first}.{snake}", first + "".join(map(str.title, rest))])
    return name if name not in taken and is_writable(Call(name, {})) else tool["name"]
