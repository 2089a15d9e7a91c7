"""The long argument lists of the native layers, by name. Each has the fields that csrc/module.cpp reads, in its order.

A test compares the names, and the extension refuses a tuple of another length.
"""

from collections import namedtuple

Block = namedtuple("Block", "norm mlp_norm gate up down width eps")
Branch = namedtuple(
    "Branch", "strength gates queries keys values evidence readout dim covered sharpness max_gain gate_offset"
)
ConvWeights = namedtuple("ConvWeights", "in_ out taps kernel")
LinearWeights = namedtuple("LinearWeights", "q k v decay out log_decay heads")
WindowWeights = namedtuple("WindowWeights", "q k v out q_norm k_norm branch width turned memory sinks eps")
WindowCall = namedtuple(
    "WindowCall",
    "keys values sink_keys sink_values rotation sink_rotation positions lengths noted_q noted_k keyed plain",
)
SsmWeights = namedtuple(
    "SsmWeights",
    "in_ out_projection norm conv_weight conv_bias a_log dt_bias skip gated_norm heads head_dim groups size kernel eps "
    "gated_eps min_step max_step",
)
MixerWeights = namedtuple(
    "MixerWeights",
    "in_ out_projection conv_weight conv_bias a_log dt_bias skip multipliers norm heads head_dim groups size kernel "
    "norm_groups norms_before_gate input_multiplier eps min_step max_step",
)
