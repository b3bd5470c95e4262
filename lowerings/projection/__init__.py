"""A few rows times several weights, in one launch that fetches the weights while the kernel before it ends."""
