"""What `torch_kiln.hf.accelerate` is made of."""
