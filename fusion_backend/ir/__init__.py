"""Index notation: the normal form that patterns match on and that holes are generated from."""
