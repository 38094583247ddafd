KILN_RATE(tiled_launch, 2, "us")
KILN_RATE(tiled_overlapped_launch, 1.2, "us")  // With dependent launch.
KILN_RATE(tiled_tensor_cores, 2560, "bytes/cycle")  // Products, times the size of an operand.
KILN_RATE(tiled_scalar, 100, "products/cycle")
KILN_RATE(tiled_shared, 128, "bytes/cycle")
KILN_RATE(tiled_fetch, 50, "bytes/cycle")
KILN_RATE(tiled_fetch_runs, 4, "runs/cycle")  // The limit for operands with short aligned runs.
KILN_RATE(tiled_half_line, 1.15, "factor")
KILN_RATE(tiled_latency, 800, "cycles")              // Of a stage's fetch.
KILN_RATE(tiled_stage, 60, "cycles")
KILN_RATE(tiled_turn, 20, "cycles")
KILN_RATE(tiled_copy, 8, "cycles")
KILN_RATE(tiled_lone_warp, 1.1, "factor")
KILN_RATE(tiled_block, 600, "cycles")
KILN_RATE(tiled_result, 4, "instructions")
KILN_RATE(tiled_staged_result, 2, "instructions")
KILN_RATE(tiled_epilogue, 80, "instructions/cycle")
KILN_RATE(tiled_overlap, 0.7, "exponent")
KILN_RATE(tiled_decode, 3, "instructions")
KILN_RATE(tiled_split_launch, 0.9, "factor")
KILN_RATE(tiled_split_bandwidth, 3e6, "bytes/us")
KILN_RATE(tiled_bandwidth, 3.3e6, "bytes/us")
KILN_RATE(tiled_l2_speedup, 2, "factor")
