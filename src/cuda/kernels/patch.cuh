// The shared memory of the convolutions that reuse their input across taps. A "patch" is a slice of
// the channels of some pixels of one plane, with the halo that their windows reach.
//
// maps[0] is the image as [plane][line][pixel][channel], where the planes of all images follow each
// other. maps[1] is the weights as [group][tap][row][depth]. Beside what wgmma_tile.cuh needs, the
// generator defines the window, and:
//   LINES, PIXELS   the results that a patch serves: one line of any length, or lines of 8
//   ROW_BYTES       of a slice of the channels: 32, 64 or 128
//   PASS_TAPS       the taps along a line that read one patch
//   PASSES          how many patches of each slice a window needs
//   X_STAGES        how many patches there is room for
//   DEPTH           taps in a stage of the weights, which have stages of their own
//   source_plane()  the plane of maps[0] that a pass reads for a plane of the result, or -1
#pragma once

#include "wgmma_tile.cuh"

constexpr int2 kHalo{(PASS_TAPS - 1) * DILATION.x, (TAPS.y - 1) * DILATION.y};
constexpr kiln::smem::Patch kPatch{LINES, PIXELS, kHalo.y, kHalo.x, STRIDE.y, STRIDE.x, ROW_BYTES};
constexpr kiln::smem::Halo kLayout{kPatch, TILE_N, DEPTH, X_STAGES};
constexpr int kBoxWidth = kPatch.box_width(), kBoxBytes = kPatch.box_bytes();
constexpr int kPhases = kPatch.phases(), kPhaseBytes = kPatch.phase_bytes();
constexpr int kBoxes = kPatch.boxes(), kFetchedBytes = kPatch.fetched_bytes();
constexpr int kXBytes = kPatch.bytes(), kWBytes = kLayout.weight_bytes();
constexpr int kSliceChannels = ROW_BYTES / sizeof(Operand);

// The barriers of the stages of x follow those of the weights.
struct Shared : Workspace {
  int stages;
  explicit Shared(int stages) : Workspace(kLayout.bytes(stages)), stages(stages) {}
  u32 x(int stage) const { return base + stage * kXBytes; }
  u32 w(int stage) const { return x(X_STAGES) + stage * kWBytes; }
  u32 x_full(int stage) const { return full(stages + stage); }
  u32 x_empty(int stage) const { return empty(stages + stage); }
};

// What lies outside the image reads as zero.
inline void load_patch(const Args& a, u32 to, u32 barrier, int4 corner) {
  barrier_expect(barrier, kFetchedBytes);
  EACH(l, kPhases * kBoxes) {
    const int phase = l / kBoxes, box = l % kBoxes;
    int4 at = corner;
    at.y += phase + box * kBoxWidth * STRIDE.x;
    load_box(to + phase * kPhaseBytes + box * kBoxBytes, barrier, a.maps[0], at);
  }
}

// Descriptors count in units of 16 bytes.
constexpr int kRowUnits = ROW_BYTES / 16;
// How many rows of a patch lie between the tile's runs of 8 pixels.
constexpr int kRunPitch = LINES > 1 ? STRIDE.y * kBoxWidth : 8, kRunUnits = kRunPitch * kRowUnits;

inline u64 describe_rows(u32 address, u64 pitch = 8) {
  return describe_narrow<ROW_BYTES>(address, pitch);
}

// Where in a patch tap `i` of a step reads its first pixel. A step has whole lines of taps, or a
// part of one line.
inline u32 start_of_tap(u32 step, int i) {
  constexpr int kStepLines = larger(DEPTH / PASS_TAPS, 1),
                kLineSteps = larger(PASS_TAPS / DEPTH, 1);
  const u32 line = TAPS.y > 1 ? step / kLineSteps * kStepLines + i / PASS_TAPS : 0;
  const u32 pixel = (step % kLineSteps * DEPTH + i % PASS_TAPS) * DILATION.x;
  return pixel % STRIDE.x * (kPhaseBytes / 16) +
         (line * DILATION.y * kBoxWidth + pixel / STRIDE.x) * kRowUnits;
}
