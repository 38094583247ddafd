"""Engines, the compiled module, and every `kiln::` op."""
