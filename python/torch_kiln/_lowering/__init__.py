"""Turns a captured graph into Kiln's IR."""
