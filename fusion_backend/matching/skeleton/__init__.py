"""Patterns with holes. `fusion_backend.skeleton` has the public names."""
