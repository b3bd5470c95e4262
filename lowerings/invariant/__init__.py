"""Reductions whose order of summation depends on nothing but the index that they run over."""
