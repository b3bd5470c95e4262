"""Routed experts, from the routed tokens to their weighted sum."""
