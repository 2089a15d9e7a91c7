"""A feature map, a gate, a mixer and a subclass, as a user would write them."""

import torch
from helpers import tiny
from torch import nn
from torch.nn import functional as F

import read_twice
from read_twice import GatedSSMForCausalLM

OPENNESS = 1.5
SECRET = "which no class names"


def both_signs(x):
    return torch.cat([x, -x], dim=-1)


class Softmaxes(read_twice.FeatureMap):
    def __init__(self, heads, feature_dim):
        super().__init__(heads, feature_dim)
        self.features = 2 * feature_dim
        self.sharpness = nn.Parameter(torch.full((heads, 1), 2.0))

    def forward(self, x):
        return both_signs(x * self.sharpness).softmax(-1)


class Reset(read_twice.Gate):
    def __init__(self, hidden_size, heads):
        super().__init__(hidden_size, heads)
        self.keep = nn.Linear(hidden_size, heads)
        nn.init.constant_(self.keep.bias, OPENNESS)

    def forward(self, x, log_gate):
        return log_gate + F.logsigmoid(self.keep(x))


class RunningMean(read_twice.Mixer):
    def __init__(self, config):
        super().__init__(config)
        self.state_shape = (config.hidden_size,)
        self.out = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, x, state):
        means = []
        for token in x.unbind(1):
            state = 0.8 * state + 0.2 * token
            means.append(state)
        return self.out(torch.stack(means, dim=1)), state


class Tempered(GatedSSMForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("shift", torch.arange(float(config.vocab_size)) / 100, persistent=False)

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits / self.temperature + self.shift
        return output


PARTS = {"softmaxes": Softmaxes, "reset": Reset, "running_mean": RunningMean}
CHANGES = {
    "map": ("jrt", {"feature_map": "softmaxes"}),
    "map with decay": ("based", {"feature_map": "softmaxes"}),
    "gate": ("mixed", {"gate": "reset"}),
    "mixer in a JRT": ("based", {"num_hidden_layers": 2, "layer_types": ["running_mean", "conv"]}),
    "mixer in a GatedSSM": ("ssm", {"layer_types": ["linear_attention", "running_mean"]}),
}


def changed(name):
    for each in PARTS.items():
        read_twice.register(*each)
    kind, fields = CHANGES[name]
    return tiny(kind, **fields)
