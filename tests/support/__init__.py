"""Fixtures, inputs and spellings that tests share. No test imports from another."""
