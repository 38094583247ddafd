#include "cuda/codegen/body.h"

#include <bit>

namespace kiln::cuda {
namespace {

constexpr int kFirstDigitId = 10'000;

bool quantizes(const Instruction& x) { return x.kind == Instruction::cast && x.fn == Fn::round; }

// Whether a small error in an operand can make a large one in the result.
bool is_discontinuous(const Instruction& x) {
  if (x.kind == Instruction::store) return !is_half(x.dtype);
  if (quantizes(x)) return x.exact;
  constexpr Fn kSteps[] = {Fn::floor, Fn::ceil, Fn::trunc, Fn::round, Fn::rem,      Fn::sin,
                           Fn::cos,   Fn::tan,  Fn::pow,   Fn::expm1, Fn::nextafter};
  return x.exact || !is_float(x.dtype) || x.dtype == DType::f64 || contains(kSteps, x.fn);
}

}  // namespace

VectorLoop::VectorLoop(const Loop& original, const std::vector<int>& widths) : loop(original) {
  int next_id = kFirstDigitId;
  Substitution vectors;
  Index numbers;
  for (const Dimension& d : joined(loop.outer, loop.inner)) {
    const int width = widths[axes.size()];
    const Axis& axis =
        axes.emplace_back(Axis{width, d.extent / width, Expr::variable(next_id++, width)});
    numbers.push_back(d.variable.atom() ? Expr::variable(next_id++, axis.count) : 0);
    if (d.variable.atom()) vectors.emplace_back(d.variable, numbers.back() * width + axis.lane);
  }
  for (Instruction& x : loop.code) x.expr = substitute(x.expr, vectors);
  const Digits digits =
      split_into_digits(numbers, mapped(loop.code, std::mem_fn(&Instruction::expr)), next_id);
  for (size_t k = 0; k < axes.size(); k++) axes[k].digits = digits.of_variable[k];
  for (Instruction& x : loop.code) {
    x.expr = substitute(x.expr, digits.substitution);
    // An edge that falls between vectors is the same for all lanes.
    for (const Axis& axis : axes) {
      if (x.kind != Instruction::holds || axis.width == 1 || !x.expr.depends_on(axis.lane))
        continue;
      if (const Expr coarse = x.expr / axis.width; !coarse.depends_on(axis.lane)) x.expr = coarse;
    }
  }
  find_lanes();
  find_precision();
}

void VectorLoop::find_lanes() {
  for (int i = 0; i < loop.code.size(); i++) {
    const Instruction& x = loop.code[i];
    // These two stand for every point, whether or not their values differ.
    const bool everywhere = x.kind == Instruction::store || x.kind == Instruction::anchor;
    int along = kNone;
    for (int j : loop.dependencies(i)) along = std::max(along, lanes_[j]);
    if (x.kind == Instruction::reduce) along = kNone;
    for (int k = 0; k < axes.size(); k++) {
      if (axes[k].width == 1) continue;
      const int domain = k - static_cast<int>(loop.outer.size());
      const bool under = domain < 0 || domain == x.domain;
      if (x.expr.depends_on(axes[k].lane) || (everywhere && under) ||
          (x.kind == Instruction::reduce && domain < 0))
        along = k;
    }
    lanes_.push_back(along);
  }
}

void VectorLoop::find_precision() {
  precise_.resize(loop.code.size());
  users_.resize(loop.code.size());
  for (size_t i = loop.code.size(); i-- > 0;) {
    if (is_discontinuous(loop.code[i])) precise_[i] = true;
    for (int j : loop.code[i].in) {
      // The error of our own quantization is far larger than that of any function.
      if (precise_[i] && !quantizes(loop.code[j])) precise_[j] = true;
      users_[j] += 1;
    }
  }
}

const char* VectorLoop::precision(int i) const {
  const Instruction& x = loop.code[i];
  // All users of a product must see the same value.
  if (x.fn == Fn::mul && is_float(x.dtype) && (x.exact || users_[i] > 1)) return "rounded";
  constexpr Fn kQuick[] = {Fn::exp, Fn::sigmoid, Fn::gelu, Fn::div};
  return !precise_[i] && contains(kQuick, x.fn) ? "quick" : "fn";
}

// Whether a load's or store's guard and positions are the same for all lanes.
bool VectorLoop::has_uniform_operands(int i) const {
  const Instruction& x = loop.code[i];
  return std::ranges::none_of(loop.dependencies(i), [&](int j) {
    return varies_along(j) && (x.in.empty() || j != x.in[0] || j == x.guard);
  });
}

int VectorLoop::vector_bytes(int i) const {
  const Instruction& x = loop.code[i];
  const Axis* axis = varies_along(i);
  const bool accesses = x.kind == Instruction::load || x.kind == Instruction::store;
  if (!accesses || !axis || x.fn != Fn::none || !has_uniform_operands(i)) return 0;
  const Expr start = x.expr - axis->lane;
  if (start.depends_on(axis->lane)) return 0;
  const int64_t size = byte_size(x.dtype);
  const int64_t bytes = alignment_of(start * size, std::min(kAlignment, size * axis->width));
  return bytes >= 4 && bytes > size ? static_cast<int>(bytes) : 0;
}

std::optional<VectorLoop::Shuffle> VectorLoop::shuffle_of(int i) const {
  const Instruction& x = loop.code[i];
  const Axis* axis = varies_along(i);
  if (x.kind != Instruction::load || !axis || !has_uniform_operands(i)) return std::nullopt;
  auto in_lane = [&](Expr address, int lane) { return substitute(address, {{axis->lane, lane}}); };
  const Expr first = in_lane(x.expr, 0), offset = x.expr - first;
  if (offset.leaves() != Index{axis->lane}) return std::nullopt;
  const Ints offsets = mapped(sequence(0, axis->width), [&](int64_t lane) {
    return in_lane(offset, static_cast<int>(lane)).hint();
  });
  const auto [low, high] = std::ranges::minmax(offsets);
  if (high - low >= axis->width) return std::nullopt;
  const auto elements = static_cast<int>(std::bit_ceil(static_cast<uint64_t>(high - low + 1)));
  const int size = byte_size(x.dtype), bytes = std::min<int>(kAlignment, elements * size);
  if (elements == 1 || bytes < 4 || bytes == size) return std::nullopt;

  // The vector must not reach past the tensor's end, so some load has to want its last element.
  auto is_loaded = [&](Expr address) {
    return std::ranges::any_of(loop.code, [&](const Instruction& y) {
      return y.kind == Instruction::load && y.slot == x.slot && y.guard == x.guard &&
             (in_lane(y.expr, 0) == address || in_lane(y.expr, axis->width - 1) == address ||
              in_lane(y.expr, axis->width - 2) == address);
    });
  };
  for (int64_t before = 0; before + high - low < elements && before * size < bytes; before++) {
    const Expr start = first + low - before;
    if (alignment_of(start * size, bytes) == bytes && is_loaded(start + elements - 1))
      return Shuffle{start, elements, bytes};
  }
  return std::nullopt;
}

std::vector<int> VectorLoop::loads_across(int i) const {
  const Instruction& x = loop.code[i];
  if (x.kind != Instruction::load || !varies_along(i) || byte_size(x.dtype) == 1) return {};
  const int64_t count = kAlignment / byte_size(x.dtype);
  const std::optional<int64_t> place = (x.expr % count).constant();
  if (!place) return {};
  std::vector<int> loads;
  for (Instruction wanted = x; loads.size() < count;) {
    wanted.expr = x.expr - *place + std::ssize(loads);
    const auto found = std::ranges::find(loop.code, wanted);
    if (found == loop.code.end()) return {};
    loads.push_back(static_cast<int>(found - loop.code.begin()));
  }
  return loads;
}

std::string combiner(Fn fn) {
  return fmt::format("[](auto x, auto y) {{ return fn::{}(x, y); }}", name_of(fn));
}

Body::Body(Source& out, const VectorLoop& loop, Body* parent, int domain, std::string suffix)
    : out_(out),
      vectors_(loop),
      loop_(loop.loop),
      parent_(parent),
      domain_(domain),
      suffix_(std::move(suffix)),
      written_(loop_.code.size()) {
  for (const VectorLoop::Axis& axis : loop.axes)
    if (axis.width > 1) variables_[axis.lane.atom()] = "Index(l)";
}

void Body::hold_faults() {
  if (!contains(mapped(loop_.code, std::mem_fn(&Instruction::kind)), Instruction::position)) return;
  out_.line("HeldFault fault{{a.control}};");
  holds_faults_ = true;
}

void Body::enter(const VectorLoop::Axis& axis, const std::string& number) {
  std::string rest = number;
  for (size_t k = axis.digits.size(); k-- > 0;) {
    const Atom* digit = axis.digits[k].atom();
    const std::string name = fmt::format("d{}{}", digit->id - kFirstDigitId, suffix_);
    variables_[digit] = k == 0 ? rest : name;
    if (k == 0) break;
    const std::string base = index(digit->a);
    out_.line("const Index {0}_up = quotient<Index>({1}, {2}), {0} = {1} - {0}_up * ({2});", name,
              rest, base);
    rest = name + "_up";
  }
}

std::string Body::variable(const Atom* x) {
  if (auto found = variables_.find(x); found != variables_.end()) return found->second;
  ensure(parent_ != nullptr, "a loop does not define {}", Expr(x));
  return parent_->variable(x);
}

std::string Body::index(Expr e) {
  return out_.index(e, [&](const Atom* x) { return variable(x); });
}

std::string Body::value(int i) {
  const Instruction& x = loop_.code[i];
  if (x.kind == Instruction::constant) return literal(x.value, x.dtype);
  if (x.kind == Instruction::anchor)
    return fmt::format("x[{} + {}]", x.slot * kGateRun, vectors_.varies_along(i) ? "l" : "0");
  if (parent_ && x.domain != domain_) return parent_->value(i);
  if (!written_[i]) write(i);
  if (vectors_.varies_along(i)) return name_of(i) + "[l]";
  return x.kind == Instruction::reduce ? name_of(i) + "[0]" : name_of(i);
}

bool Body::is_plain_load(int i) const {
  std::function<bool(int)> needs_no_memory = [&](int user) {
    return std::ranges::all_of(loop_.dependencies(user), [&](int j) {
      const Instruction::Kind kind = loop_.code[j].kind;
      return (kind == Instruction::holds || kind == Instruction::map) && needs_no_memory(j);
    });
  };
  const Instruction& x = loop_.code[i];
  return x.kind == Instruction::load && x.domain == domain_ && needs_no_memory(i);
}

std::string Body::pack_type(int i) const {
  return fmt::format("Pack<{}, {}>", loop_.code[i].dtype, vectors_.varies_along(i)->width);
}

std::string Body::address_of_vector(int i) {
  const Instruction& x = loop_.code[i];
  return fmt::format("{} + ({})", out_.pointer(x.slot, x.dtype),
                     index(x.expr - vectors_.varies_along(i)->lane));
}

void Body::fill(int i) {
  if (!vectors_.varies_along(i)) return out_.line("{} = {};", name_of(i), expression(i));
  const int guard = loop_.code[i].guard;
  const std::string condition = guard == kNone ? "" : ", " + value(guard);
  out_.line("{}.load<{}>({}{});", name_of(i), vectors_.vector_bytes(i), address_of_vector(i),
            condition);
}

std::string Body::expression(int i) {
  const Instruction& x = loop_.code[i];
  const auto in = mapped(x.in, [&](int j) { return value(j); });
  switch (x.kind) {
    case Instruction::index:
      return index(x.expr);
    case Instruction::holds:
      return index(x.expr) + " >= 0";
    case Instruction::load: {
      if (x.dtype == DType::f32 && x.expr.constant() && x.guard == kNone &&
          out_.task().is_constant(x.slot))
        return fmt::format("load_constant({} + {})", out_.pointer(x.slot, x.dtype), x.expr);
      const std::string loaded =
          fmt::format("widen({}[{}])", out_.pointer(x.slot, x.dtype), index(x.expr));
      return x.guard == kNone ? loaded : fmt::format("{} ? {} : 0", value(x.guard), loaded);
    }
    case Instruction::position:
      return fmt::format("check_position({}, {}, {}, {}, {})",
                         (parent_ ? parent_ : this)->holds_faults_ ? "fault" : "a.control",
                         std::min(x.site, kLastSite), x.guard == kNone ? "true" : value(x.guard),
                         in[0], index(x.extent));
    case Instruction::map:
      return fmt::format("{}::{}({})", vectors_.precision(i), kiln::name_of(x.fn),
                         fmt::join(in, ", "));
    case Instruction::cast:
      return fmt::format("{}<{}>({})", quantizes(x) ? "quantize" : "cast", x.dtype, in[0]);
    default:
      fail<InternalError>("instruction {} is used before it is computed in\n{}", i, loop_.text());
  }
}

void Body::write(int i) {
  const Instruction& x = loop_.code[i];
  for (int j : loop_.dependencies(i)) value(j);
  written_[i] = true;
  if (vectors_.vector_bytes(i)) {
    out_.line("{} {};", pack_type(i), name_of(i));
    return fill(i);
  }
  if (const auto shuffle = vectors_.shuffle_of(i)) return write_shuffled(i, *shuffle);
  if (const auto loads = vectors_.loads_across(i); !loads.empty()) return write_across(loads);
  const VectorLoop::Axis* axis = vectors_.varies_along(i);
  auto define = [&](std::string_view type, const std::string& name, const std::string& text) {
    if (!axis) return out_.line("const {} {} = {};", type, name, text);
    out_.line("{0} {1}[{2}]; EACH(l, {2}) {1}[l] = {3};", type, name, axis->width, text);
  };
  define(short_name(compute_type(x.dtype)), name_of(i), expression(i));
  if (x.kind != Instruction::position || !x.expr.atom()) return;
  const std::string name = name_of(i) + "_at";
  define("Index", name, fmt::format("{} ? {} : 0", value(i), value(x.in[0])));
  variables_[x.expr.atom()] = axis ? name + "[l]" : name;
}

// The lanes are unrolled, so the compiler picks their elements from registers.
void Body::write_shuffled(int i, const VectorLoop::Shuffle& shuffle) {
  const Instruction& x = loop_.code[i];
  const VectorLoop::Axis& axis = *vectors_.varies_along(i);
  // The compiler does not merge equal loads that have a guard.
  auto holds_vector = [&](int j) {
    const Instruction& y = loop_.code[j];
    return y.kind == Instruction::load && y.slot == x.slot && y.guard == x.guard &&
           y.domain == x.domain && y.expr == shuffle.start + axis.lane &&
           shuffle.elements == axis.width && vectors_.vector_bytes(j);
  };
  int plain = 0;
  while (plain < loop_.code.size() && !holds_vector(plain)) plain++;
  std::string vector = name_of(i) + "_vector";
  if (plain < loop_.code.size()) {
    value(plain);
    vector = name_of(plain);
  } else {
    out_.line("Pack<{}, {}> {};", x.dtype, shuffle.elements, vector);
    out_.line("{}.load<{}>({} + ({}){});", vector, shuffle.bytes, out_.pointer(x.slot, x.dtype),
              index(shuffle.start), x.guard == kNone ? "" : ", " + value(x.guard));
  }
  out_.line("{0} {1}[{2}]; EACH(l, {2}) {1}[l] = {3}[{4}];", compute_type(x.dtype), name_of(i),
            axis.width, vector, index(x.expr - shuffle.start));
}

// Each lane loads one vector, and each of `loads` takes one element from every lane's.
void Body::write_across(const std::vector<int>& loads) {
  const Instruction& x = loop_.code[loads[0]];
  const int width = vectors_.varies_along(loads[0])->width;
  const std::string vectors = name_of(loads[0]) + "_across";
  out_.line("Pack<{}, {}> {}[{}];", x.dtype, loads.size(), vectors, width);
  out_.line("EACH(l, {}) {}[l].load<16>({} + ({}){});", width, vectors,
            out_.pointer(x.slot, x.dtype), index(x.expr),
            x.guard == kNone ? "" : ", " + value(x.guard));
  for (int k = 0; int i : loads) {
    out_.line("{0} {1}[{2}]; EACH(l, {2}) {1}[l] = {3}[l][{4}];", compute_type(x.dtype), name_of(i),
              width, vectors, k++);
    written_[i] = true;
  }
}

void Body::store(int i) {
  const Instruction& x = loop_.code[i];
  const VectorLoop::Axis* axis = vectors_.varies_along(i);
  const std::string stored = value(x.in[0]);
  const std::string guard = x.guard == kNone ? "" : fmt::format("if ({}) ", value(x.guard));
  if (const int bytes = vectors_.vector_bytes(i)) {
    const Instruction& source = loop_.code[x.in[0]];
    const bool packs = quantizes(source) && source.dtype == x.dtype;
    out_.line("{0} {1}[{2}]; EACH(l, {2}) {1}[l] = {3};",
              packs ? DType::f32 : compute_type(x.dtype), name_of(i), axis->width,
              packs ? value(source.in[0]) : stored);
    return out_.line("{}store{}<{}>({}, {});", guard, packs ? "_quantized" : "", bytes,
                     address_of_vector(i), name_of(i));
  }
  const std::string target = fmt::format("{}[{}]", out_.pointer(x.slot, x.dtype), index(x.expr));
  const std::string start = (axis ? fmt::format("EACH(l, {}) ", axis->width) : "") + guard;
  if (x.fn == Fn::none) return out_.line("{}{} = narrow<{}>({});", start, target, x.dtype, stored);
  if (x.fn == Fn::add) return out_.line("{}accumulate(&{}, {});", start, target, stored);
  out_.line("{}update(&{}, {}, {});", start, target, stored, combiner(x.fn));
}

void Body::copy_stored(int store, std::string_view array) {
  const int width = vectors_.varies_along(store)->width;
  const std::string packed = name_of(store) + "_packed";
  out_.line("EACH(l, {}) {}[l] = {};", width, array, value(loop_.code[store].in[0]));
  out_.line("{} {};", pack_type(store), packed);
  out_.line("{}.set({});", packed, array);
  out_.line("EACH(l, {}) {}[l] = {}[l];", width, array, packed);
}

void Body::store_all(const std::string& condition) {
  std::vector<int> stores;
  for (int i = 0; i < loop_.code.size(); i++) {
    if (loop_.code[i].kind != Instruction::store || loop_.code[i].domain != domain_) continue;
    stores.push_back(i);
    for (int j : loop_.dependencies(i)) value(j);
  }
  const bool guarded = !stores.empty() && !condition.empty();
  if (guarded) out_.line("if ({}) {{", condition);
  for (int i : stores) store(i);
  if (guarded) out_.line("}}");
}

}  // namespace kiln::cuda
