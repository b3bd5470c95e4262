"""Lifts Dynamo's graph into index notation, finds patterns in it and replaces them."""
