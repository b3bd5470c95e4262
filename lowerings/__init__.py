"""How to compute each family: its op, launch plan and templates."""
