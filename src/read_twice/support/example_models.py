"""The small trained models that come with the package."""

from pathlib import Path

from read_twice.support.checks import require

NAMES = ("jrt", "based", "gated-ssm")
FOLDER = Path(__file__).parent.parent / "trained"


def example_model(name: str) -> str:
    """Returns the folder of a small trained model and its tokenizer, for `from_pretrained`. Nothing is downloaded.

    These are demonstrations, and know no language. Each copies a field's value out of a record, and the GatedSSM also
    writes tool calls. The folder's README.md shows the prompt, and gives the accuracy.

    Args:
        name: "jrt", "based" or "gated-ssm".
    """
    require(name in NAMES, f"There is no example model {name!r}. Choose from {', '.join(NAMES)}.")
    return str(FOLDER / name)
