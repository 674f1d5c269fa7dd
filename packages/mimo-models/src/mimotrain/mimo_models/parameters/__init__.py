"""Logical parameters: their names, the pieces of them that a rank holds, and their starting values."""
