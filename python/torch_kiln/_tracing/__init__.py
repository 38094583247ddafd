"""Exports a module, and checks for behaviour that `torch.export` would silently drop."""
