"""A language model's head: a few numbers for each token, from logits that are never held in float32."""
