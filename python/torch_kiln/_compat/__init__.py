"""What exists only because Torch-TensorRT has it."""
