"""Shows the example GatedSSM's forget gates, and what it recalls as they are scaled. Nothing is downloaded."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from read_twice import example_model, forget_gates, jrt_prompt

RECORD = "Package: harlow\nVersion: 2.4-1\nSection: utils\nPriority: optional"

tokenizer = AutoTokenizer.from_pretrained(example_model("gated-ssm"))
inputs = jrt_prompt(tokenizer, RECORD, "Version?", cue="Version:", repeats=2)
length = inputs.input_ids.shape[1]

for scale in (0.1, 1, 10, 100):
    model = AutoModelForCausalLM.from_pretrained(example_model("gated-ssm"))
    model.scale_decay(scale)
    gates = forget_gates(model, inputs.input_ids)[0]  # [length, layers, heads]
    left = gates[1:].prod(0).mean()
    answer = tokenizer.decode(model.generate(**inputs, max_new_tokens=8)[0, length:], skip_special_tokens=True)
    print(f"Decay scale {scale:>4}: {left:4.0%} of the first token is left after {length}. It answers {answer!r}")
