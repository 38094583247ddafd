KILN_RATE(tiled_launch, 1.23, "us")
KILN_RATE(tiled_overlapped_launch, 0.4, "us")       // With dependent launch.
KILN_RATE(tiled_tensor_cores, 2690, "bytes/cycle")  // Products, times the size of an operand.
KILN_RATE(tiled_scalar, 80, "products/cycle")
KILN_RATE(tiled_rounding, 2.85, "instructions")  // To TF32, for each float of a warp's fragments.
KILN_RATE(tiled_splitting, 7, "instructions")    // The same for splitting it into parts.
KILN_RATE(tiled_decoding, 12.9, "instructions")  // For each quantized weight of a stage.
KILN_RATE(tiled_shared_reads, 175, "bytes/cycle")  // As far as the products do not hide them.
KILN_RATE(tiled_fetch, 0.87, "lines/cycle")        // Of 128 bytes, or parts of them.
KILN_RATE(tiled_fetch_runs, 8, "runs/cycle")  // The limit for operands with short aligned runs.
KILN_RATE(tiled_latency, 743, "cycles")       // Of a stage's fetch.
KILN_RATE(tiled_stage, 60, "cycles")          // That a block of four warps loses at each barrier.
KILN_RATE(tiled_turn, 2.5, "cycles")          // More for each turn,
KILN_RATE(tiled_copy, 1.4, "cycles")          // for each of a thread's copies,
KILN_RATE(tiled_boxes, 62, "cycles")          // or for those of TMA.
KILN_RATE(tiled_block, 640, "cycles")         // To start one.
KILN_RATE(tiled_queue, 0.21, "share")         // Of the time to fill all stages, before any product.
KILN_RATE(tiled_result, 3.3, "instructions")  // Beside those of the epilogue's own code.
KILN_RATE(tiled_staged_result, 8.7, "instructions")  // More for each copy in shared memory.
KILN_RATE(tiled_result_latency, 1.66, "cycles")      // For each instruction of one thread.
KILN_RATE(tiled_stores, 11, "bytes/cycle")           // With the epilogue's loads.
KILN_RATE(tiled_exposed_epilogue, 0.57, "share")     // While another block multiplies.
KILN_RATE(tiled_join_launch, 1.47, "us")             // Of the kernel that adds partial sums.
KILN_RATE(tiled_join_bandwidth, 5.6e6, "bytes/us")
KILN_RATE(tiled_bandwidth, 3.98e6, "bytes/us")
KILN_RATE(tiled_l2_speedup, 1.53, "factor")    // For activations that fit in wgmma_l2_room.
KILN_RATE(tiled_beside_wgmma, 1.5, "factor")  // So that it takes no turn of wgmma's in a search.
