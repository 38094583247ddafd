// The functional collectives of torch.distributed. A step is complete when the next begins, so
// there is nothing to wait for.
#include "aten/families.h"

namespace kiln::aten {
namespace {

// `rows` is the size of the result's first axis.
Val collective(const Call& c, Collective::Kind kind,
               const std::function<Expr(Expr, int64_t)>& rows) {
  const Val x = c[0].val();
  const std::string reduce_op = c["reduce_op"] ? c["reduce_op"].text() : "sum";
  const auto reduction = enum_named(reduce_op, Collective::Reduction::avg);
  if (!reduction || x.dtype() == DType::b8 || x.dtype() == DType::i16)
    fail<Unsupported>("a collective '{}' of {} has no lowering", reduce_op, long_name(x.dtype()));
  if (!c.context.trips.empty()) fail<Unsupported>("a collective stands in a loop");
  Shape shape = x.shape();
  if (rows) shape.at(0) = rows(shape.at(0), c["group_size"].integer());
  Node node;
  node.op = Op::call;
  node.dtype = x.dtype();
  node.shape = {numel(shape)};
  node.callee = Collective{kind, *reduction, c["group_name"].text()};
  node.in = {x.flat().node()};
  return Val(c.builder(), c.builder().add_node(std::move(node))).reshape(shape);
}

}  // namespace

void add_collectives(Rules& rules) {
  using enum Collective::Kind;
  rules.add("_c10d_functional.wait_tensor", [](const Call& c) { return c[0]; });
  rules.add("_c10d_functional.all_reduce",
            [](const Call& c) { return collective(c, all_reduce, nullptr); });
  rules.add("_c10d_functional.all_gather_into_tensor", [](const Call& c) {
    return collective(c, all_gather, [](Expr rows, int64_t ranks) { return rows * ranks; });
  });
  rules.add("_c10d_functional.reduce_scatter_tensor", [](const Call& c) {
    return collective(c, reduce_scatter, [&](Expr rows, int64_t ranks) {
      c.builder().require_equal(rows % ranks, 0, "each rank gets as many rows");
      return rows / ranks;
    });
  });
}

}  // namespace kiln::aten
