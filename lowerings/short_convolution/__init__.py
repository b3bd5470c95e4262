"""A causal depthwise convolution of a few taps with its activation, on tensors whose channels lie side by side."""
