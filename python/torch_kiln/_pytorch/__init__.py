"""PyTorch's private names, and every patch of PyTorch."""
