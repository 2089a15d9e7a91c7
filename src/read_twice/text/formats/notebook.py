"""A Jupyter notebook as Markdown."""

import json
import re
from collections.abc import Iterator
from typing import Any

from read_twice.text.formats.escapes import without_colours

INLINE_PICTURE = re.compile(r"data:[\w/+.-]+;base64,[\w+/=]+")


def notebook_text(text: str, name: str) -> str:
    """Its cells, each with what it printed. Pictures are left out."""
    try:
        blocks = [block for cell in json.loads(text)["cells"] for block in _blocks(cell)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{name} is not a notebook of format 4 ({error!r:.80}). Open it in Jupyter, and save it again."
        ) from None
    return INLINE_PICTURE.sub("", "\n\n".join(blocks))


def _blocks(cell: dict[str, Any]) -> Iterator[str]:
    source = "".join(cell["source"]).rstrip()
    if cell["cell_type"] != "code":
        yield source
    elif source:
        printed = without_colours("\n".join(filter(None, map(_printed, cell.get("outputs", ())))))
        code = f"{source}\nOutput: {printed}" if printed else source
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
        yield f"{fence}\n{code}\n{fence}"


def _printed(output: dict[str, Any]) -> str:
    if output["output_type"] == "error":
        return f"{output['ename']}: {output['evalue']}"
    data = output.get("data", {})
    text = "".join(output.get("text") or data.get("text/markdown") or data.get("text/plain", "")).rstrip()
    return f"\n{text}" if "\n" in text else text  # so that a table's columns stay in line
