"""Measures tactics on a GPU, and fits the rates of src/cuda/rate_table.h to their times."""
