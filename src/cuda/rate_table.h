// Every rate of the cost models, as KILN_RATE(name, value, unit). rates.h includes this list.
//
// The values are for an H100, and rates.cpp scales them to the figures of each GPU: "bytes/us" by
// the bandwidth of its memory, any other "/us" by its clock, and the rates that it lists by the
// tensor cores, L2 or the like. `python -m benchmarks.fit_costs` measures tactics on a GPU and fits
// the rates again. A cycle is one of a multiprocessor's, and "factor" and "share" have no unit.

// Shared by several models.
KILN_RATE(clock, 1700, "cycles/us")
KILN_RATE(prologue_overlapped, 1, "us")  // A norm as a kernel of its own, with dependent launch.
KILN_RATE(prologue_alone, 2, "us")       // The same without.
KILN_RATE(unpacking_launch, 1.5, "us")
KILN_RATE(unpacking_bandwidth, 2e6, "bytes/us")  // Of the dequantized weights.

// tactics/loops.cpp
KILN_RATE(loops_launch, 1.5, "us")
KILN_RATE(loops_bandwidth, 2.5e6, "bytes/us")
// Loops over windows: pools and depthwise convolutions.
KILN_RATE(windows_setup, 40, "instructions")
KILN_RATE(windows_address, 12, "instructions")  // For each load or store.
KILN_RATE(windows_unary, 5, "instructions")     // For each element of a function such as exp.
KILN_RATE(windows_binary, 0.6, "instructions")  // The same for add or max.
KILN_RATE(windows_latency, 2, "warps")          // A scheduler takes as long as with this many more.

// codegen/dots.cpp: a matmul as a loop.
KILN_RATE(dots_launch, 1.3, "us")
KILN_RATE(dots_product, 4, "instructions")
KILN_RATE(dots_unaligned_product, 12, "instructions")
KILN_RATE(dots_dequantize, 2, "instructions")   // More for each product with quantized weights.
KILN_RATE(dots_group_scale, 8, "instructions")  // And more still if they have groups.
KILN_RATE(dots_result, 300, "instructions")
KILN_RATE(dots_issue, 1000, "instructions/us")  // Of each of a multiprocessor's 128 lanes.
KILN_RATE(dots_cache_bandwidth, 3e6, "bytes/us")
KILN_RATE(dots_bandwidth, 2.5e6, "bytes/us")

// tactics/tiled_cost.cpp. These are a fit to 500 times of matmuls and convolutions on an H200.
KILN_RATE(tiled_launch, 1.23, "us")
KILN_RATE(tiled_overlapped_launch, 0.4, "us")       // With dependent launch.
KILN_RATE(tiled_least, 1.6, "us")                   // That even the smallest problem takes.
KILN_RATE(tiled_tensor_cores, 2690, "bytes/cycle")  // Products, times the size of an operand.
KILN_RATE(tiled_scalar, 80, "products/cycle")
KILN_RATE(tiled_rounding, 2.85, "instructions")    // To TF32, for each float of a warp's fragments.
KILN_RATE(tiled_splitting, 7, "instructions")      // The same for splitting it into parts.
KILN_RATE(tiled_decoding, 12.9, "instructions")    // For each quantized weight of a stage.
KILN_RATE(tiled_shared_reads, 175, "bytes/cycle")  // As far as the products do not hide them.
KILN_RATE(tiled_fetch, 0.87, "lines/cycle")        // Of 128 bytes, or parts of them.
KILN_RATE(tiled_fetch_runs, 4, "runs/cycle")  // The limit for operands with short aligned runs.
KILN_RATE(tiled_latency, 743, "cycles")       // Of a stage's fetch.
KILN_RATE(tiled_stage, 60, "cycles")          // That a block of four warps loses at each barrier.
KILN_RATE(tiled_turn, 2.5, "cycles")          // More for each turn,
KILN_RATE(tiled_copy, 1.4, "cycles")          // for each of a thread's copies,
KILN_RATE(tiled_boxes, 90, "cycles")          // or for those of TMA.
KILN_RATE(tiled_block, 640, "cycles")         // To start one.
KILN_RATE(tiled_queue, 0.21, "share")         // Of the time to fill all stages, before any product.
KILN_RATE(tiled_result, 3.3, "instructions")  // Beside those of the epilogue's own code.
KILN_RATE(tiled_staged_result, 8.7, "instructions")  // More for each copy in shared memory.
KILN_RATE(tiled_result_latency, 1.66, "cycles")      // For each instruction of one thread.
KILN_RATE(tiled_stores, 11, "bytes/cycle")           // With the epilogue's loads.
KILN_RATE(tiled_exposed_epilogue, 0.57, "share")     // While another block multiplies.
KILN_RATE(tiled_join_launch, 1.47, "us")             // Of the kernel that adds partial sums.
KILN_RATE(tiled_join_bandwidth, 3.9e6, "bytes/us")
KILN_RATE(tiled_bandwidth, 2.77e6, "bytes/us")
KILN_RATE(tiled_l2_speedup, 1.53, "factor")   // For activations that fit in wgmma_l2_room.
KILN_RATE(tiled_beside_wgmma, 1.5, "factor")  // So that it takes no turn of wgmma's in a search.

// tactics/stem.cpp
KILN_RATE(stem_launch, 2, "us")
KILN_RATE(stem_issue, 3, "instructions/cycle")    // Of all of a multiprocessor's warps.
KILN_RATE(stem_latency, 3, "cycles/instruction")  // Of one warp.
KILN_RATE(stem_bandwidth, 2.8e6, "bytes/us")

// tactics/depthwise.cpp. These are a fit to the blocks of MobileNets on an H200.
KILN_RATE(depthwise_launch, 2.1, "us")
KILN_RATE(depthwise_issue, 1.33, "instructions/cycle")  // Of a scheduler, as the model counts them.
KILN_RATE(depthwise_latency, 0.53, "cycles/instruction")  // More, however many warps it has.
KILN_RATE(depthwise_product, 10.3, "instructions")        // An mma and its share of an ldmatrix.
KILN_RATE(depthwise_turn, 33, "instructions")
KILN_RATE(depthwise_setup, 2.1, "factor")  // For a thread's start, which waits for its weights.
KILN_RATE(depthwise_projection, 68, "instructions")  // For each four results of a strip.
KILN_RATE(depthwise_bandwidth, 2.44e6, "bytes/us")

// tactics/thin.cpp
KILN_RATE(thin_launch, 1.7, "us")
KILN_RATE(thin_bandwidth, 3e6, "bytes/us")
KILN_RATE(thin_early_limit, 135e3, "bytes")    // A multiprocessor's, during the kernel before.
KILN_RATE(thin_early_saving, 0.6, "share")     // Of the time of those bytes.
KILN_RATE(thin_l2_room, 36e6, "bytes")         // For prefetched weights.
KILN_RATE(thin_eviction, 0.3, "share")         // More time for each doubling beyond that.
KILN_RATE(thin_late_waves, 1.1, "factor")      // For many waves of blocks that do not prefetch.
KILN_RATE(thin_refill, 0.9, "us")              // To fill all stages again from memory.
KILN_RATE(thin_prefetched_refill, 0.5, "us")   // The same from L2.
KILN_RATE(thin_imbalance, 0.4, "blocks")       // More on the busiest multiprocessor.
KILN_RATE(thin_issue, 120e3, "weights/us")     // Of a multiprocessor, with quantized weights.
KILN_RATE(thin_plain_weights, 0.7, "factor")   // Of that time, with 16-bit weights.
KILN_RATE(thin_rows_to_double, 16, "rows")     // More rows that double it.
KILN_RATE(thin_warps_to_fill, 9, "warps")      // Fewer leave the multiprocessor idle at times.
KILN_RATE(thin_copy, 0.15, "us")               // A block's start, in which it copies its rows of x.
KILN_RATE(thin_prologue, 0.25, "us")           // The same if it computes them.
KILN_RATE(thin_x_to_double, 8192, "elements")  // Of x, that double either.
// Shared memory that the blocks of a multiprocessor take from the kernels beside them.
KILN_RATE(thin_crowding, 0.5, "us")  // If they take all of their room. It grows with the square.
KILN_RATE(thin_small_room, 110e3, "bytes")
KILN_RATE(thin_large_room, 170e3, "bytes")
KILN_RATE(thin_large_matrix, 12e6, "bytes")  // The least weights that get the large room.

// tactics/wgmma_cost.cpp. These are a least-squares fit to the tuner's times over CNNs and
// transformers, except those of decoding, which are counts of instructions.
KILN_RATE(wgmma_clock, 1780, "cycles/us")
KILN_RATE(wgmma_launch, 0.88, "us")
KILN_RATE(wgmma_full_launch, 0.74, "us")    // More if the blocks fill the GPU.
KILN_RATE(wgmma_cluster_launch, 0.4, "us")  // More for a cluster that multicasts.
KILN_RATE(wgmma_cluster_fit, 0.9, "share")  // Of the multiprocessors that large clusters can use.
KILN_RATE(wgmma_bandwidth, 3.04e6, "bytes/us")
KILN_RATE(wgmma_l2_room, 24e6, "bytes")     // For activations.
KILN_RATE(wgmma_l2_speedup, 2.4, "factor")  // If they fit.
KILN_RATE(wgmma_early_room, 1.5, "share")   // Less what the blocks fill: weights that come early.
KILN_RATE(wgmma_ragged_weights, 1.9, "factor")  // For rows that end within a cache line.
KILN_RATE(wgmma_sparse, 0.56, "factor")         // Of the bytes and instructions of dense weights.
KILN_RATE(wgmma_shared_writes, 178, "bytes/cycle")
KILN_RATE(wgmma_l2_reads, 58, "bytes/cycle")
KILN_RATE(wgmma_latency, 1320, "cycles")        // Of a stage's fetch.
KILN_RATE(wgmma_stages_in_use, 0.93, "stages")  // Being read, and so not being fetched.
KILN_RATE(wgmma_stage_gap, 36, "cycles")        // For which the tensor cores idle between stages.
KILN_RATE(wgmma_stage_issue, 100, "cycles")     // That a warpgroup spends on a stage's barriers.
KILN_RATE(wgmma_exchange, 0.49, "us")           // Of partial sums, when blocks split the depth.
KILN_RATE(wgmma_exchanged_sum, 0.021, "us")     // More for each sum of a thread.
// The epilogue. Most are for each of a thread's results.
KILN_RATE(wgmma_store_setup, 460, "cycles")
KILN_RATE(wgmma_store, 15, "cycles")
KILN_RATE(wgmma_unary, 12.5, "cycles")  // More for a function such as GELU,
KILN_RATE(wgmma_binary, 1.8, "cycles")  // for one such as add,
KILN_RATE(wgmma_other, 1.3, "cycles")   // and for a load, a cast or a store.
KILN_RATE(wgmma_swapped_store, 1.1, "factor")
KILN_RATE(wgmma_cooperative_store, 1.5, "factor")
KILN_RATE(wgmma_overlapped_store, 1.2, "factor")  // While another warpgroup multiplies.
KILN_RATE(wgmma_deferred_store, 1.3, "factor")    // Between the next tile's stages,
KILN_RATE(wgmma_deferred_stall, 0.4, "share")     // and how much of it delays those.
KILN_RATE(wgmma_cut, 7500, "cycles")              // To pass on the sums of a cut of a tile's depth.
KILN_RATE(wgmma_gathered_row, 12, "cycles")       // To copy a row's slice without TMA.
KILN_RATE(wgmma_overlap, 0.6, "exponent")         // n warpgroups in turn are n^this times as fast.
// Decoding, for a warp's 16 columns of a slice.
KILN_RATE(wgmma_decode_int8, 56, "cycles")
KILN_RATE(wgmma_decode_other, 72, "cycles")
KILN_RATE(wgmma_decode_groups, 20, "cycles")    // More with group scales.
KILN_RATE(wgmma_decode_handover, 48, "cycles")  // More to pass the registers to wgmma.
KILN_RATE(wgmma_decode_idle, 60, "cycles")      // Of the tensor cores, under a single warpgroup.
KILN_RATE(wgmma_list_groups, 0.7, "us")         // To find the tiles of a grouped matmul.
KILN_RATE(wgmma_split_floats, 235, "cycles")    // Into parts, for 64 rows of a slice.

// tactics/halo.cpp and march.cpp. These are from an H200.
KILN_RATE(halo_swapped_stream, 10, "cycles")  // For each result and further tensor of an epilogue.
KILN_RATE(halo_large_teams, 0.87, "factor")
KILN_RATE(march_launch, 3, "us")
KILN_RATE(march_handover, 250, "cycles")  // That the tensor cores idle, for 64 rows of a plane.
KILN_RATE(march_step, 350, "cycles")      // More until the same warpgroup multiplies again.

// tactics/line.cpp. These are from an H200.
KILN_RATE(line_launch, 1.6, "us")
KILN_RATE(line_instruction, 18, "cycles")  // That a wgmma takes beyond its products.
KILN_RATE(line_tile, 2000, "cycles")       // That a warpgroup waits, at barriers and for memory.

// tactics/flash.cpp. A step's are for one warp.
KILN_RATE(flash_launch, 1, "us")
KILN_RATE(flash_product, 0.074, "cycles")  // For each element of a key, and slab of 16 rows.
KILN_RATE(flash_softmax, 1, "cycles")      // For each key and slab.
KILN_RATE(flash_addition, 0.97, "cycles")  // More, unless tensor cores add up the weights.
KILN_RATE(flash_load, 0.037, "cycles")     // For each element of a key, from shared memory.
KILN_RATE(flash_fetch, 0.05, "cycles")     // The same, into shared memory.
KILN_RATE(flash_float32, 6.7, "factor")    // Three TF32 products and their splitting, over one.
KILN_RATE(flash_step, 100, "cycles")
KILN_RATE(flash_block, 640, "cycles")
KILN_RATE(flash_stalls, 1.56, "factor")        // A step's latency over its cycles of issue.
KILN_RATE(flash_step_latency, 1140, "cycles")  // The least that this can be.
KILN_RATE(flash_block_latency, 1500, "cycles")
KILN_RATE(flash_join, 1000, "cycles")
KILN_RATE(flash_join_part, 11, "cycles")
KILN_RATE(flash_join_cluster, 280, "cycles")
KILN_RATE(flash_join_kernel, 1600, "cycles")

// tactics/wgmma_flash.cpp. A step's are for one warpgroup.
KILN_RATE(wgmma_flash_launch, 1.8, "us")
KILN_RATE(wgmma_flash_softmax, 4, "cycles")     // For each key. The products run beside it.
KILN_RATE(wgmma_flash_key, 1.1, "cycles")       // More for each key.
KILN_RATE(wgmma_flash_addition, 0.4, "cycles")  // More, unless wgmma adds up the weights.
KILN_RATE(wgmma_flash_mask, 3, "cycles")        // And more, for a mask that differs by row.
KILN_RATE(wgmma_flash_step, 200, "cycles")
KILN_RATE(wgmma_flash_block, 200, "cycles")
KILN_RATE(wgmma_flash_stalls, 1.3, "factor")  // A step's latency over its cycles of issue.
KILN_RATE(wgmma_flash_step_latency, 100, "cycles")
KILN_RATE(wgmma_flash_block_latency, 1800, "cycles")
KILN_RATE(wgmma_flash_exposed, 0.7, "share")  // Of all that latency.

// tactics/persistent_flash.cpp. A key's and a tile's are for one warpgroup.
KILN_RATE(persistent_flash_launch, 3, "us")
KILN_RATE(persistent_flash_element, 0.06, "cycles")  // The products, for each element of a key.
KILN_RATE(persistent_flash_key, 5.5, "cycles")      // More for each key, divided by the warpgroups.
KILN_RATE(persistent_flash_softmax, 2, "cycles")    // For each key. The products run beside it.
KILN_RATE(persistent_flash_latency, 12, "cycles")   // More, divided by the warpgroups.
KILN_RATE(persistent_flash_swap, 6.5, "cycles")     // More, if two blocks share a head.
KILN_RATE(persistent_flash_join, 4, "us")           // The kernel that joins the pieces of the tail.
KILN_RATE(persistent_flash_partial, 0.4, "cycles")  // More, for each sum of a tile.
KILN_RATE(persistent_flash_step, 150, "cycles")     // For all warpgroups together.
KILN_RATE(persistent_flash_tile, 600, "cycles")
// With multicast. It draws less power, which raises the clock under a lasting load.
KILN_RATE(persistent_flash_twins, 0.98, "factor")

// tactics/scan.cpp. A round is four elements for each thread.
KILN_RATE(scan_launch, 1.5, "us")
KILN_RATE(scan_round, 0.6, "us")
KILN_RATE(scan_strided_round, 2, "us")

// tactics/recurrence_variants.cpp. Most are a fit to the times of ten layers on an H200.
KILN_RATE(recurrence_launch, 3, "us")
KILN_RATE(recurrence_grid_launch, 5, "us")  // More for a cooperative launch, and the one before it.
KILN_RATE(recurrence_fetch, 29, "bytes/cycle")  // Of a block: its weights, and others' outputs.
KILN_RATE(recurrence_mma, 6.1, "cycles")        // For a scheduler to issue one.
KILN_RATE(recurrence_fma, 1.6, "cycles")        // The same without tensor cores.
KILN_RATE(recurrence_mma_latency, 60, "cycles")
KILN_RATE(recurrence_step, 255, "cycles")
KILN_RATE(recurrence_gate, 73, "cycles")  // For each gate of a thread's cells.
KILN_RATE(recurrence_cluster_latency, 230, "cycles")
KILN_RATE(recurrence_cluster_fit, 0.91, "share")  // Of the multiprocessors that clusters can use.
KILN_RATE(recurrence_grid_latency, 780, "cycles")
// A step that is spelled out as a matmul and a loop, in one direction.
KILN_RATE(recurrence_spelled_step, 6, "us")
KILN_RATE(recurrence_spelled_share, 0.6, "share")  // Of the rates of the vendor's matmuls.

// tactics/sort.cpp
KILN_RATE(sort_launch, 1.1, "us")
KILN_RATE(sort_stage, 0.15, "us")       // Of the bitonic network.
KILN_RATE(sort_stage_byte, 9e-6, "us")  // More for each byte that a block holds.
KILN_RATE(sort_stage_item, 9e-7, "us")  // More for each item.
KILN_RATE(sort_merge, 4, "us")
KILN_RATE(sort_merge_item, 2e-5, "us")
KILN_RATE(sort_pair, 2.2e-7, "us")         // For a sort by ranks, which compares all pairs.
KILN_RATE(sort_block, 8e-4, "us")          // More for each of its blocks.
KILN_RATE(sort_run, 0.05, "us")            // And for each 32 comparisons of one thread.
KILN_RATE(sort_round, 0.35, "us")          // For each result that a warp selects.
KILN_RATE(sort_round_item, 1.55e-6, "us")  // More for each item of all lines.
KILN_RATE(nms_launch, 4, "us")
KILN_RATE(nms_walk, 32, "boxes/us")

// vendor/staged.cpp: cuBLASLt and cuDNN.
KILN_RATE(vendor_launch, 4, "us")
KILN_RATE(vendor_unoverlapped_launch, 7, "us")  // Among kernels that use dependent launch.
KILN_RATE(vendor_wgmma, 5000, "bytes/cycle")    // Products, times the size of an operand.
KILN_RATE(vendor_tensor_cores, 3800, "bytes/cycle")
KILN_RATE(vendor_scalar, 110, "products/cycle")
KILN_RATE(vendor_attention, 0.5, "share")  // Of those rates.
KILN_RATE(vendor_bandwidth, 2.5e6, "bytes/us")
KILN_RATE(vendor_staging_launch, 2, "us")  // Of a loop before or after the call.
KILN_RATE(vendor_staging_bandwidth, 1.25e6, "bytes/us")
