"""Bounds on the size of a hole and on a search's effort. Real models are far below them; past one is a miss."""

MOST_VALUES = 2048  # tensors that one hole computes. The gates of mHC with 20 rounds are about 150.
LONGEST_EPILOGUE = 32  # values of the code after a product that join it
MOST_CUTS = 512  # sets of arguments that a user's pattern is tried with, for one result
MOST_PROOFS = 600  # traces of a user's pattern, for one result

TOO_LARGE = f"it has more than {MOST_VALUES} operations, the most that go into one kernel. Use fewer to fuse."
