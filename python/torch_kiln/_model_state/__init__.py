"""Snapshots of a model's Python objects, to notice and undo changes to them."""
