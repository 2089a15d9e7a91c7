"""Runs llama.cpp's own converter on a model with random weights, which has no tokenizer: CONVERTER ARGUMENT..."""

import runpy
import sys
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING


def write_no_vocabulary(model: Any) -> None:
    model.gguf_writer.add_tokenizer_model("none")
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    source = Path(sys.argv[0]).parent
    sys.path[:0] = str(source), str(source / "gguf-py")
    import conversion

    find_class = conversion.get_model_class

    def without_vocabulary(*args: Any, **kwargs: Any) -> type:
        found = find_class(*args, **kwargs)
        found.set_vocab = write_no_vocabulary
        return found

    conversion.get_model_class = without_vocabulary
    # The transformers that it pins lacks this class, whose defaults would add experts to what config.json says.
    del CONFIG_MAPPING._mapping["nemotron_h"]
    runpy.run_path(sys.argv[0], run_name="__main__")
