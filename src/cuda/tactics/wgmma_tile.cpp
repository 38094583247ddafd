#include "cuda/tactics/wgmma_tile.h"

#include "ir/packed_weights.h"

namespace kiln::cuda {
namespace {

// A gated epilogue needs neighbouring fragments together.
int fragments_together(const WgmmaTile& t, const Step& step) {
  return step.loops[0].gated && !t.swap ? 2 : 1;
}

int owners(const WgmmaTile& t, const Step& step) {
  return std::gcd(t.mma_columns() / 8 / fragments_together(t, step), t.split);
}

int chunk(const WgmmaTile& t, const Step& step) {
  const int owned = t.mma_columns() / 8 / owners(t, step);
  int count = 16 / byte_size(step.dtype);
  if (t.defers) return count;  // The last chunk may be short.
  while (owned % count != 0 || count % fragments_together(t, step) != 0) count--;
  return count;
}

int64_t tiles_across(const WgmmaTile& t, const Task& task, const Sizes& sizes) {
  return ceil_div(sizes(Contraction(task.step).columns), t.columns);
}

// The blocks that take different tiles. Their number is a multiple of `period`.
int64_t takers(const WgmmaBlock& v, const Task& task, int64_t tiles, int64_t period) {
  const int64_t fit = int64_t{v.resident} * task.architecture.multiprocessors;
  return v.split > 1 ? tiles : std::clamp(fit / period * period, period, tiles);
}

std::string sums_in_registers(const Ints& sums, char kind) {
  auto one = [&](int64_t i) { return fmt::format(R"("+{}"(d[{}]))", kind, i); };
  return fmt::format("{}", fmt::join(mapped(sums, one), ", "));
}

}  // namespace

int WgmmaTile::threads() const {
  const int consumers = 128 * groups * teams;
  if (splits_floats) return consumers + 128;
  return consumers + (consumers == 256 && accumulators() >= 48 ? 128 : 32);
}

smem::Tile WgmmaTile::layout(const Step& step) const {
  return {.rows = rows,
          .columns = columns,
          .swap = swap,
          .warpgroups = groups * teams,
          .split = split,
          .owners = owners(*this, step),
          .chunk = chunk(*this, step),
          .result_bytes = byte_size(step.dtype),
          .has_affine = step.operand(Role::bias) || step.operand(Role::scale),
          .staging_warps = staging_warps};
}

WgmmaTile WgmmaTile::with(int WgmmaTile::* field, int value) const {
  WgmmaTile changed = *this;
  changed.*field = value;
  return changed;
}

WgmmaTile WgmmaTile::swapped() const {
  WgmmaTile changed = *this;
  changed.swap = true;
  return changed;
}

WgmmaTile WgmmaTile::deferring() const {
  WgmmaTile changed = *this;
  changed.defers = true;
  return changed;
}

std::string WgmmaTile::name() const {
  // Stored names say "pair" for cooperative, "teams" for ping-pong and "twins" for multicast.
  return fmt::format("{}x{}{}{}{}{}{}{}", rows, columns, swap ? " swap" : "",
                     groups > 1 ? " pair" : "", teams > 1 ? " teams" : "",
                     multicast > 1 ? " twins" : "", defers ? " deferring" : "",
                     split > 1 ? fmt::format(" split {}", split) : "");
}

void WgmmaTile::write(Source& out) const {
  const Step& step = out.task().step;
  write_contraction(out);
  out.line("constexpr int TILE_M = {}, TILE_N = {}, GROUPS = {}, TEAMS = {};", rows, columns,
           groups, teams);
  out.line("constexpr int SPLIT = {}, OWNERS = {}, MULTICAST = {}, CHUNK = {};", split,
           owners(*this, step), multicast, chunk(*this, step));
  out.line("constexpr int STAGING_WARPS = {};", staging_warps);
  out.line("constexpr bool SWAP = {};", swap);
  write_wgmma(out, "wgmma", step.operand(Role::x).dtype, mma_columns());
}

bool WgmmaBlock::suits(const Task& task, int64_t tiles) const {
  const int64_t processors = task.architecture.multiprocessors;
  if (mma_columns() / 8 % fragments_together(*this, task.step) != 0) return false;
  const int across = mma_columns();
  if (task.step.operand(Role::x).dtype == DType::i8 && across > 24 && across % 16 != 0)
    return false;
  if (promotes(task.step) && accumulators() > (threads() == 288 ? 32 : 64)) return false;
  if (multicast > 1 && task.step.op != Op::matmul) return false;
  if (split > 1 && task.step.op == Op::grouped_matmul) return false;
  if (split == 1) return teams == 1 || tiles > processors;
  return teams == 1 && mma_rows() == 64 * groups && tiles * split <= 2 * processors;
}

int WgmmaBlock::room(const Step& step, int blocks) const {
  constexpr int kSharedPerProcessor = 228 << 10, kReservedPerBlock = 1 << 10;
  if (blocks > 1 && threads() == 384) return 0;
  return kSharedPerProcessor / blocks - kReservedPerBlock - layout(step).bytes();
}

std::string WgmmaBlock::settings() const {
  return fmt::format("; {} stages, {} resident, release {}", stages, resident, int{release});
}

Kernel WgmmaBlock::finish(Source& out, std::string_view body, int operand_bytes, int maps) const {
  const int bytes = operand_bytes + layout(out.task().step).bytes();
  return out.finish("hopper.cuh", body, threads(), bytes, maps);
}

Launch WgmmaBlock::launch(const Task& task, const Kernel& kernel, const Sizes& sizes, int64_t tiles,
                          int operand_bytes, int64_t period) const {
  if (keeps_columns(task)) period = tiles_across(*this, task, sizes) * multicast;
  const int64_t blocks = takers(*this, task, tiles, period) * split;
  Launch launch(kernel, sizes, blocks, operand_bytes + layout(task.step).bytes());
  launch.cluster = split * multicast;
  launch.control.stages = stages;
  launch.control.release = release;
  return launch;
}

Tiling WgmmaBlock::tiling(const Task& task, const Sizes& sizes, int64_t tiles) const {
  const int64_t across = tiles_across(*this, task, sizes);
  const smem::Tile own = layout(task.step);
  const int slabs = mma_rows() / 64 / groups, owned = mma_columns() / 8 / own.owners;
  const int registers = threads() == 384 ? 196 : threads() == 160 ? 160 : 64;
  return {.tiles = tiles / across,
          .takers = teams * takers(*this, task, tiles, across * multicast) / across,
          .shares = swap ? own.owners : 4 * groups,
          .span = swap ? 16 : owned * 8,
          .column_sets = swap ? slabs : owned / own.chunk,
          .thread_rows = 2 * (swap ? owned : slabs),
          .spare_registers = registers - accumulators()};
}

std::vector<Release> releases(bool one_tile_each) {
  if (!one_tile_each) return {kAfterWait};
  return {kAfterWait, kAtEntry, kBeforeEpilogue};
}

void write_wgmma(Source& out, std::string_view name, DType operand, int columns, WgmmaForm form) {
  const bool a_in_registers = form.a_in_registers;
  const Ints sums = sequence(0, columns / 2);
  const int next = columns / 2;
  const char* type = operand == DType::f32  ? "tf32"
                     : operand == DType::i8 ? "s8"
                                            : short_name(operand);
  const bool is_integral = operand == DType::i8;
  const std::string a = a_in_registers
                            ? fmt::format("{{%{}}}", fmt::join(sequence(next, next + 4), ",%"))
                            : fmt::format("%{}", next);
  const int b = next + (a_in_registers ? 4 : 1);
  std::string options = is_integral ? "" : ", 1, 1";
  if (is_half(operand))
    options += fmt::format("{}, {}", a_in_registers ? "" : ", 0", int{form.transposes_b});
  out.line("inline void {}({}* d, {} a, u64 b, bool adds = true) {{", name,
           is_integral ? "i32" : "f32", a_in_registers ? "const u32*" : "u64");
  out.line(R"(asm volatile("{{.reg .pred p; setp.ne.u32 p, %{}, 0;")", b + 1);
  out.line(R"(  "wgmma.mma_async.sync.aligned.m64n{}k{}.{}.{}.{} {{%{}}}, {}, %{}, p{};}}")",
           columns, 32 / byte_size(operand), is_integral ? "s32" : "f32", type, type,
           fmt::join(sums, ",%"), a, b, options);
  out.line("  : {}", sums_in_registers(sums, is_integral ? 'r' : 'f'));
  out.line(R"(  : {}, "l"(b), "r"(u32(adds)));)",
           a_in_registers ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))");
  out.line("}}");
}

void write_sparse_wgmma(Source& out, DType operand, int columns) {
  const Ints sums = sequence(0, columns / 2);
  const int next = columns / 2;
  out.line("inline void sparse_wgmma(f32* d, u64 a, u64 b, u32 positions, int selector) {{");
  for (int selector : {0, 1}) {
    out.line(R"(if (selector == {}) asm volatile("{{.reg .pred p; setp.eq.u32 p, 0, 0;")",
             selector);
    out.line(R"(  "wgmma.mma_async.sp.sync.aligned.m64n{0}k32.f32.{1}.{1} {{%{2}}},")", columns,
             operand, fmt::join(sums, ",%"));
    out.line(R"(  "%{}, %{}, %{}, {}, p, 1, 1, 0, 0;}}")", next, next + 1, next + 2, selector);
    out.line(R"(  : {} : "l"(a), "l"(b), "r"(positions));)", sums_in_registers(sums, 'f'));
  }
  out.line("}}");
}

bool suits_wgmma(const Task& task) {
  const Step& step = task.step;
  const DType dtype = step.operand(Role::x).dtype;
  return (is_half(dtype) || (dtype == DType::f32 && step.tf32) || is_quantized(dtype)) &&
         byte_size(step.dtype) > 1 && step.operand(Role::x).has_aligned_rows() &&
         step.operand(Role::w).has_aligned_rows();
}

}  // namespace kiln::cuda
