"""Where Torch-TensorRT keeps its graph passes."""
