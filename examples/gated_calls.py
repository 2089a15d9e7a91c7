"""Has the example GatedSSM call tools that it has never seen, and shows what its gates do. Nothing is downloaded."""

from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from read_twice import Toolbox, example_model, memory_lengths

STRONG_SCALE = 100


def set_timer(minutes: int) -> None:
    """Start a countdown.

    Args:
        minutes: The length of the countdown.
    """


def get_weather(city: str, days: int) -> None:
    """Get the forecast for a city.

    Args:
        city: The name of the city.
        days: The number of days ahead.
    """


def resize_image(width: int, height: int) -> None:
    """Change the size of an image.

    Args:
        width: The new width.
        height: The new height.
    """


REQUESTS = {
    set_timer: "Set a timer for 15 minutes.",
    get_weather: "What is the weather in Lisbon for the next 3 days?",
    resize_image: "Resize the image to a width of 640 and a height of 480.",
}


def show_calls() -> None:
    for tool, request in REQUESTS.items():
        reply = Toolbox(model, tokenizer, [tool]).call(request, tool_choice=tool.__name__, max_new_tokens=48)
        calls = [
            f"{name}({', '.join(f'{key}={value!r}' for key, value in given.items())})" for name, given in reply.calls
        ]
        print(f"    {request}\n        {', '.join(calls) or 'No whole call.'}")


disable_progress_bar()
model = AutoModelForCausalLM.from_pretrained(example_model("gated-ssm"))
tokenizer = AutoTokenizer.from_pretrained(example_model("gated-ssm"))
print("\nA GatedSSM of the same size, which has seen only invented tools, is shown one tool for each request:")
show_calls()

text = "\n".join(f"Function {tool.__name__}: {request}" for tool, request in REQUESTS.items())
print("\nIts memory lengths: the tokens over which each head's state fades to 1/e.")
for layer, lengths in enumerate(memory_lengths(model, tokenizer(text, return_tensors="pt").input_ids).tolist()):
    print(f"    layer {layer}:" + "".join(f"{length:>10,.1f}" for length in lengths))

model.scale_decay(STRONG_SCALE)
print(f"\nAfter model.scale_decay({STRONG_SCALE}), it forgets that many times faster:")
show_calls()
