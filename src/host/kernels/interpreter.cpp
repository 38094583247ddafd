#include "host/interpreter.h"

#include "base/parallel.h"
#include "host/arrays.h"

namespace kiln::host {
namespace {

constexpr int64_t kBlock = 1024;

// The values of instructions and of index expressions at some points, each computed on demand.
class Points {
 public:
  // `rows` holds what does not vary along the inner dimension.
  Points(const Job& job, const Loop& loop, Points* rows = nullptr, const Tile* tile = nullptr)
      : job_(job), loop_(loop), rows_(rows), tile_(tile), values_(loop.code.size()) {}

  // Moves on to `count` new points. With `rows`, each of its points stands for `repeat` of these.
  void reset(int64_t count, int64_t repeat = 1) {
    count_ = count;
    repeat_ = repeat;
    used_ = 0;
    std::ranges::fill(values_, nullptr);
    atoms_.clear();
  }

  // Lets a variable take the values first + (point / hold) % period.
  void assign(Expr variable, int64_t first, int64_t hold, int64_t period) {
    if (!variable.atom()) return;
    int64_t* x = atoms_[variable.atom()] = fresh<int64_t>();
    for (int64_t i = 0, held = 0, step = 0; i < count_; i++) {
      x[i] = first + step;
      if (++held < hold) continue;
      held = 0;
      if (++step == period) step = 0;
    }
  }

  const void* value(int i) {
    if (!values_[i]) values_[i] = compute(i);
    return values_[i];
  }

  // All loads come before all stores, so that a step may overwrite what it reads.
  void store_all(int domain = kNone) {
    struct Pending {
      const Instruction& x;
      const int64_t *at, *guard;
      const void* values;
    };
    std::vector<Pending> pending;
    for (const Instruction& x : loop_.code)
      if (x.kind == Instruction::store && x.domain == domain)
        pending.push_back({x, evaluate(x.expr), guard_of(x), value(x.in[0])});
    for (const Pending& p : pending)
      store(p.x.dtype, job_.slots[p.x.slot], p.at, p.guard, p.x.fn, p.values, count_);
  }

  // Calls `visit(points, length)` on runs of an inner dimension. A run lies in each of our points.
  template <class Visit>
  void walk(int domain, Visit visit) {
    if (!inner_) inner_ = std::make_unique<Points>(job_, loop_, this);
    const int64_t extent = job_.sizes(loop_.inner[domain].extent);
    for (int64_t first = 0, length = 0; first < extent; first += length) {
      length = std::min(extent - first, kBlock / count_);
      inner_->reset(count_ * length, length);
      inner_->assign(loop_.inner[domain].variable, first, 1, length);
      visit(*inner_, length);
    }
  }

  // Computes all that `walk` will need of us, since walks cannot nest.
  void reduce_all() {
    for (int i = 0; i < loop_.code.size(); i++)
      if (loop_.code[i].kind == Instruction::reduce) value(i);
  }

 private:
  template <class T>
  T* fresh() {
    if (used_ == pool_.size())
      pool_.push_back(std::make_unique_for_overwrite<std::byte[]>(kBlock * 8));
    return reinterpret_cast<T*>(pool_[used_++].get());
  }

  template <class T>
  T* repeated(const T* row_values) {
    T* x = fresh<T>();
    for (int64_t row = 0; row * repeat_ < count_; row++)
      std::fill_n(x + row * repeat_, repeat_, row_values[row]);
    return x;
  }

  const int64_t* guard_of(const Instruction& x) {
    return x.guard == kNone ? nullptr : static_cast<const int64_t*>(value(x.guard));
  }

  const int64_t* evaluate(Expr e) {
    if (e.atom() && e.has_variables()) return evaluate(e.atom());
    auto* sum = fresh<int64_t>();
    std::fill_n(sum, count_, 0);
    for (const Term& term : e.terms()) {
      int64_t scale = term.coefficient;
      const int64_t* product = nullptr;
      for (const Atom* factor : term.factors) {
        if (const Expr alone(factor); !alone.has_variables()) {
          scale *= job_.sizes(alone);
        } else if (const int64_t* x = evaluate(factor); !product) {
          product = x;
        } else {
          const int64_t* before = std::exchange(product, fresh<int64_t>());
          std::transform(x, x + count_, before, const_cast<int64_t*>(product), std::multiplies{});
        }
      }
      for (int64_t i = 0; i < count_; i++) sum[i] += product ? scale * product[i] : scale;
    }
    return sum;
  }

  const int64_t* evaluate(const Atom* atom) {
    if (auto found = atoms_.find(atom); found != atoms_.end()) return found->second;
    if (atom->kind == Atom::kVariable) {
      for (int i = 0; i < loop_.code.size(); i++) {
        const Instruction& x = loop_.code[i];
        if (x.kind != Instruction::position || x.expr.atom() != atom) continue;
        if (rows_ && x.domain == kNone) break;
        value(i);
        return atoms_.at(atom);
      }
      ensure(rows_ != nullptr, "a loop does not define {}", Expr(atom));
      return atoms_[atom] = repeated(rows_->evaluate(atom));
    }
    const int64_t *a = evaluate(atom->a), *b = evaluate(atom->b);
    auto* x = fresh<int64_t>();
    for (int64_t i = 0; i < count_; i++) {
      if (atom->kind != Atom::kQuotient) {
        x[i] = atom->kind == Atom::kMin ? std::min(a[i], b[i]) : std::max(a[i], b[i]);
      } else if (b[i] <= 0) {
        x[i] = b[i] == 0 ? 0 : floor_div(-a[i], -b[i]);
      } else {
        const bool small = static_cast<uint64_t>(a[i] | b[i]) >> 32 == 0;
        x[i] = small ? static_cast<uint32_t>(a[i]) / static_cast<uint32_t>(b[i])
                     : floor_div(a[i], b[i]);
      }
    }
    return atoms_[atom] = x;
  }

  const void* compute(int i) {
    const Instruction& x = loop_.code[i];
    if (rows_ && x.domain == kNone) {
      return with_register_type(x.dtype, [&]<class T>(T) -> const void* {
        return repeated(static_cast<const T*>(rows_->value(i)));
      });
    }
    if (x.kind == Instruction::index) return evaluate(x.expr);
    void* result = fresh<std::byte>();
    auto* flags = static_cast<int64_t*>(result);
    const DType operand_type = x.in.empty() ? x.dtype : compute_type(loop_.code[x.in.back()].dtype);
    switch (x.kind) {
      case Instruction::constant:
        with_register_type(x.dtype, [&]<class T>(T) {
          const T constant = is_float(x.dtype) ? static_cast<T>(x.value.real())
                                               : static_cast<T>(x.value.integer());
          std::fill_n(static_cast<T*>(result), count_, constant);
        });
        break;
      case Instruction::holds: {
        const int64_t* margin = evaluate(x.expr);
        for (int64_t k = 0; k < count_; k++) flags[k] = margin[k] >= 0;
        break;
      }
      case Instruction::load:
        load(x.dtype, job_.slots[x.slot], evaluate(x.expr), guard_of(x), result, count_);
        break;
      case Instruction::position:
        position(x, flags);
        break;
      case Instruction::map:
        map(x.fn, operand_type, mapped(x.in, [&](int k) { return value(k); }).data(), result,
            count_);
        break;
      case Instruction::cast:
        if (x.fn == Fn::round) quantize(x.dtype, value(x.in[0]), result, count_);
        if (x.fn == Fn::none) cast(operand_type, x.dtype, value(x.in[0]), result, count_);
        break;
      case Instruction::reduce: {
        std::vector<Partial> partials(count_, start_reduction(x.fn, operand_type));
        walk(x.over, [&](Points& inner, int64_t length) {
          const void* terms = inner.value(x.in[0]);
          for (int64_t k = 0; k < count_; k++)
            reduce(x.fn, operand_type, terms, k * length, length, partials[k]);
        });
        for (int64_t k = 0; k < count_; k++)
          finish_reduction(x.fn, operand_type, partials[k], result, k);
        break;
      }
      default:
        anchor(x, result);
    }
    return result;
  }

  void position(const Instruction& x, int64_t* valid) {
    const auto* given = static_cast<const int64_t*>(value(x.in[0]));
    const int64_t *guard = guard_of(x), extent = job_.sizes(x.extent);
    auto* variable = fresh<int64_t>();
    for (int64_t k = 0; k < count_; k++) {
      const bool wanted = !guard || guard[k];
      valid[k] = wanted && given[k] >= 0 && given[k] < extent;
      variable[k] = valid[k] ? given[k] : 0;
      if (wanted && !valid[k]) job_.fault(x.site);
    }
    if (x.expr.atom()) atoms_[x.expr.atom()] = variable;
  }

  void anchor(const Instruction& x, void* result) {
    const int64_t *row = evaluate(loop_.outer[0].variable),
                  *column = evaluate(loop_.outer[1].variable);
    with_register_type(x.dtype, [&]<class T>(T) {
      for (int64_t k = 0; k < count_; k++) {
        int64_t c = column[k];
        if (loop_.gated) c += (c / kGateRun + x.slot) * kGateRun;
        const int64_t at = (row[k] - tile_->first_row) * tile_->columns + c - tile_->first_column;
        static_cast<T*>(result)[k] = static_cast<const T*>(tile_->values)[at];
      }
    });
    cast(compute_type(x.dtype), x.dtype, result, result, count_);
  }

  const Job& job_;
  const Loop& loop_;
  Points* rows_;
  const Tile* tile_;
  std::unique_ptr<Points> inner_;
  int64_t count_ = 0, repeat_ = 1;
  std::vector<const void*> values_;
  std::unordered_map<const Atom*, int64_t*> atoms_;
  std::vector<std::unique_ptr<std::byte[]>> pool_;
  size_t used_ = 0;
};

}  // namespace

void run_loop(const Job& job, const Loop& loop) {
  int64_t longest = 1;
  for (const Dimension& d : loop.inner) longest = std::max(longest, job.sizes(d.extent));
  bool scatters = false;
  std::set<int> domains;
  for (const Instruction& x : loop.code) {
    if (x.kind != Instruction::store) continue;
    if (x.domain != kNone) domains.insert(x.domain);
    scatters |= job.step.slots[x.slot].reads;
  }
  const int64_t extent = job.sizes(loop.outer[0].extent);
  const int64_t block = std::max<int64_t>(kBlock / longest, 1);
  const int64_t task = block * std::max<int64_t>(64 * kBlock / (block * longest), 1);
  // A scatter's writes may meet, so they keep their order.
  const int threads = scatters ? 1 : job.threads;
  parallel_for(ceil_div(extent, task), threads, [&](int64_t t) {
    Points points(job, loop);
    for (int64_t first = t * task; first < std::min(extent, (t + 1) * task); first += block) {
      points.reset(std::min(block, extent - first));
      points.assign(loop.outer[0].variable, first, 1, block);
      points.reduce_all();
      for (int domain : domains)
        points.walk(domain, [&](Points& inner, int64_t) { inner.store_all(domain); });
      points.store_all();
    }
  });
}

void run_epilogue(const Job& job, const Tile& tile) {
  const Loop& loop = job.step.loops[0];
  const int64_t merged = loop.gated ? 2 : 1, columns = tile.columns / merged;
  const int64_t block = kBlock / columns;
  Points points(job, loop, nullptr, &tile);
  for (int64_t row = 0; row < tile.rows; row += block) {
    points.reset(std::min(block, tile.rows - row) * columns);
    points.assign(loop.outer[0].variable, tile.first_row + row, columns, block);
    points.assign(loop.outer[1].variable, tile.first_column / merged, 1, columns);
    points.store_all();
  }
}

}  // namespace kiln::host
