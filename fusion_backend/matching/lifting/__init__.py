"""From a graph to terms: a rule for each ATen op, applied to the calls that each node makes."""

from fusion_backend.matching.lifting import rules

__all__ = ["rules"]  # Importing them fills `array.RULES` and `array.MOVES`.
