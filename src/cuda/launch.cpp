#include "cuda/launch.h"

namespace kiln::cuda {
namespace {

// Bounds the absolute value of `e`, and raises `peak` to that of any part of it.
double magnitude(Expr e, const Sizes& sizes, double& peak) {
  double sum = 0;
  for (const Term& term : e.terms()) {
    double product = std::abs(static_cast<double>(term.coefficient));
    peak = std::max(peak, product);
    for (const Atom* x : term.factors) {
      if (x->kind == Atom::kSymbol) {
        product *= std::abs(static_cast<double>(sizes(Expr(x))));
      } else if (x->kind == Atom::kVariable) {
        product *= static_cast<double>(sizes(x->a) - 1);
      } else {
        const double a = magnitude(x->a, sizes, peak), b = magnitude(x->b, sizes, peak);
        const double divisor = x->b.has_variables() ? 1 : static_cast<double>(sizes(x->b));
        product *=
            x->kind == Atom::kQuotient ? std::ceil(a / std::max(divisor, 1.0)) : std::max(a, b);
      }
      peak = std::max(peak, product);
    }
    sum += product;
  }
  peak = std::max(peak, sum);
  return sum;
}

}  // namespace

bool Kernel::fits(const Sizes& sizes) const {
  double peak = 0;
  for (Expr e : narrow) magnitude(e, sizes, peak);
  return peak < 1 << 30;  // The rest is for threads past the end, whose indices overshoot.
}

Launch::Launch(const Kernel& kernel, const Sizes& sizes, int64_t blocks, int shared_bytes)
    : kernel(&kernel), blocks(blocks), shared_bytes(shared_bytes) {
  if (blocks > std::numeric_limits<int32_t>::max())
    fail<Unsupported>("a step needs {} thread blocks, which is more than CUDA allows", blocks);
  ensure(shared_bytes <= kernel.shared_limit, "a launch takes {} bytes of shared memory, of {}",
         shared_bytes, kernel.shared_limit);
  const size_t before = kernel.maps * sizeof(CUtensorMap) + sizeof(Control) + kernel.slots * 8L;
  const Ints values = sizes(kernel.symbols);
  arguments_.resize(round_up(static_cast<int64_t>(before + values.size() * 8), 64));
  std::ranges::copy(std::as_bytes(std::span(values)), arguments_.data() + before);
}

void Launch::place(const Addresses& slots) {
  if (vendor) {
    slots_ = slots;
    return;
  }
  std::byte* to = arguments_.data();
  auto append = [&](const void* from, size_t bytes) {
    to = std::copy_n(static_cast<const std::byte*>(from), bytes, to);
  };
  for (Map& m : maps) {
    KILN_CU(cuTensorMapReplaceAddress, &m.map, slots[m.slot] + m.offset);
    append(&m.map, sizeof m.map);
  }
  append(&control, sizeof control);
  append(static_cast<const void*>(slots.data()), kernel->slots * sizeof(Address));
}

void Launch::enqueue(CUstream stream, bool overlaps) {
  if (vendor) return vendor(slots_, stream);
  CUlaunchAttribute attributes[3] = {};
  CUlaunchAttribute* next = attributes;
  if (overlaps) {
    next->id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    next++->value.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster > 1) {
    next->id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    next++->value.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
  }
  if (is_cooperative) {
    next->id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    next++->value.cooperative = 1;
  }
  CUlaunchConfig config{};
  config.gridDimX = blocks;
  config.blockDimX = kernel->threads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = shared_bytes;
  config.hStream = stream;
  config.attrs = attributes;
  config.numAttrs = next - attributes;
  void* arguments = arguments_.data();
  KILN_CU(cuLaunchKernelEx, &config, kernel->function, &arguments, nullptr);
}

CUDA_KERNEL_NODE_PARAMS Launch::node_params(void** arguments) {
  *arguments = arguments_.data();
  CUDA_KERNEL_NODE_PARAMS params{};
  params.func = kernel->function;
  params.gridDimX = blocks;
  params.blockDimX = kernel->threads;
  params.gridDimY = params.gridDimZ = params.blockDimY = params.blockDimZ = 1;
  params.sharedMemBytes = shared_bytes;
  params.kernelParams = arguments;
  return params;
}

CUgraphNode Launch::append_to(CUgraph graph, CUgraphNode before, bool overlaps) {
  void* arguments = nullptr;
  const CUDA_KERNEL_NODE_PARAMS params = node_params(&arguments);
  CUgraphNode node = nullptr;
  KILN_CU(cuGraphAddKernelNode, &node, graph, nullptr, 0, &params);
  if (cluster > 1) {
    CUkernelNodeAttrValue value{};
    value.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
    KILN_CU(cuGraphKernelNodeSetAttribute, node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &value);
  }
  if (is_cooperative) {
    CUkernelNodeAttrValue value{};
    value.cooperative = 1;
    KILN_CU(cuGraphKernelNodeSetAttribute, node, CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &value);
  }
  if (before) driver().add_dependency(graph, before, node, overlaps);
  return node;
}

void Launch::update(CUgraphExec graph, CUgraphNode node) {
  void* arguments = nullptr;
  const CUDA_KERNEL_NODE_PARAMS params = node_params(&arguments);
  KILN_CU(cuGraphExecKernelNodeSetParams, graph, node, &params);
}

}  // namespace kiln::cuda
