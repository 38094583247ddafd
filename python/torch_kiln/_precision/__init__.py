"""Mixed precision, calibration, quantization and sparsity, on a captured graph."""
