"""Turns TorchScript into an exported program, by interpreting it under `torch.export`."""
