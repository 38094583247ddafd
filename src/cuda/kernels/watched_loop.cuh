// A pointwise loop that stores images, and gathers a norm's statistics of them on the way. A thread
// keeps its channels and its image, and fills one entry of the table of moments.cuh.
//
// Beside what that file needs, the generator defines:
//   points()    of an image, for each channel. A point may stand for several pixels.
//   at_point()  carries out TAIL_WIDTH channels of a point, and shows `watch` each vector it stores
//   RESIDENT    blocks to leave registers for
#pragma once

#include "moments.cuh"

constexpr int kSharedBytes = 0;

KERNEL(RESIDENT) {
  a.control.release_if(kAtEntry);
  const Index vectors = columns(a) / TAIL_WIDTH, thread = Index(blockIdx.x) * THREADS + threadIdx.x;
  const Index taker = quotient(thread, vectors), vector = thread - taker * vectors;
  const Index image = quotient(taker, entries(a)), entry = taker - image * entries(a);
  a.control.wait();
  if (image < norm_images(a)) {
    Moments moments;
#pragma unroll 1
    for (Index point = entry; point < points(a); point += entries(a)) {
      at_point(a, image, point, vector, [&](const float* x) { moments.add(x); });
      moments.settle();
    }
    moments.store(a, image, entry, vector * TAIL_WIDTH);
  }
  a.control.finish();
}
