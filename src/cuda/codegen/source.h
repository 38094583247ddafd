// The text of one kernel, as it is written.
#pragma once

#include "cuda/tactic.h"

namespace kiln::cuda {

// Generated code calls its Args `a`, and its type for index arithmetic `Index`.
class Source {
 public:
  using Namer = std::function<std::string(const Atom* variable)>;

  Source(const Task& task, bool wide) : task_(task), wide_(wide) {}
  const Task& task() const { return task_; }

  // A line that ends with '{' opens a block, and one that starts with '}' closes it.
  template <class... Args>
  void line(fmt::format_string<Args...> pattern, Args&&... args) {
    add_line(fmt::format(pattern, std::forward<Args>(args)...));
  }
  // An expression of type Index. Variables are named by `namer`, or as "i" and their id.
  std::string index(Expr e, const Namer& namer = nullptr);
  // States that hand-written code computes `e` as an Index.
  void uses(Expr e);
  // Defines `Index name(const Args&)`.
  void size_function(std::string_view name, Expr e);
  std::string pointer(int slot, DType dtype);
  // From now on the variable `copy` picks among the slots of this loop's copies, if it has any.
  void enter(const Loop& loop) { copies_ = loop.copies, slots_per_copy_ = loop.slots_per_copy; }
  // Makes `expression` the pointer of a slot that is no argument of the kernel.
  void redirect(int slot, std::string expression) { redirected_[slot] = std::move(expression); }

  // `header` is included before the lines and `body`, if any, after them.
  Kernel finish(std::string_view header, std::string_view body, int threads, int maps = 0);

 private:
  void add_line(const std::string& text);
  std::string polynomial(Expr e, const Namer& namer);
  std::string atom(const Atom* x, const Namer& namer);

  const Task& task_;
  bool wide_;
  std::string text_;
  int depth_ = 0, copies_ = 1, slots_per_copy_ = 0;
  std::map<int, DType> types_;  // Of slots, as first used.
  std::map<int, std::string> redirected_;
  Kernel kernel_;
};

// In the compute type of `dtype`.
std::string literal(Scalar value, DType dtype);

// The largest power of two up to `limit` that is known to divide `e`.
int64_t alignment_of(Expr e, int64_t limit);

}  // namespace kiln::cuda
