"""Linear attention and state-space layers."""
