"""Turns a captured graph into a compiled module: partitions it and builds its engines."""
