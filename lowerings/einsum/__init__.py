"""Any contraction of two operands, generated from its indices."""
