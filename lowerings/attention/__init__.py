"""Attention over a cache, split along the sequence."""
