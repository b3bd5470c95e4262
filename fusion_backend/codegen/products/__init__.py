"""The generator of matrix products: one main loop, with holes on its operands and on its results."""
