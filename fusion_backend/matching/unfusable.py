"""How any step of matching gives up on a block."""


class Unfusable(Exception):
    """Raised with a sentence that tells the user what to change. From `build`, it makes the match a miss."""
