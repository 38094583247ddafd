"""Turns an exported program or TorchScript into a captured graph."""
