#include "cuda/code.h"

#include "base/digest.h"
#include "base/parallel.h"
#include "cuda/catalog.h"

namespace kiln::cuda {
namespace {

std::string key_of(const Kind& kind, const Sizes& sizes) {
  return hex_digest(fmt::format("sizes {}\n{}", sizes(kind.symbols), kind.task.key()));
}

}  // namespace

void record(const Kernel& kernel, const Toolkit& toolkit, Code& code) {
  code.kernels[toolkit.jit.key_of(kernel.source)] =
      toolkit.device ? toolkit.device->image_of(kernel.function) : kernel.image;
}

void record(Catalog& catalog, const Toolkit& toolkit, Code& code) {
  for (const Kind& kind : catalog.kinds()) {
    for (const Kind::Choice& choice : kind.choices) {
      code.tactics[key_of(kind, choice.sizes)] = choice.built->tactic->name;
      code.notes["tactics.txt"] +=
          fmt::format("{} at {} = {}: {}\n{}", kind.task.step.title(), kind.symbols,
                      choice.sizes(kind.symbols), choice.built->tactic->name, choice.timings);
      for (const Kernel& kernel : choice.built->kernels) {
        const std::string file = hex_digest(kernel.source) + ".cu";
        code.notes["kernels/" + file] = kernel.source;
        code.notes["tactics.txt"] += fmt::format("  kernels/{}\n", file);
        record(kernel, toolkit, code);
      }
    }
  }
  code.arch = toolkit.architecture.name();
  code.card = toolkit.architecture;
  code.toolkit = toolkit.jit.toolkit();
}

void restore(Catalog& catalog, const Sizes& sizes, const Code& code) {
  std::vector<Catalog::Order> orders;
  for (Kind& kind : catalog.kinds())
    if (!has_choice(kind, sizes) && code.tactics.contains(key_of(kind, sizes)))
      orders.push_back({&kind, nullptr, &sizes});
  parallel_for(std::ssize(orders), hardware_threads(), [&](int64_t i) {
    const std::string& name = code.tactics.at(key_of(*orders[i].kind, sizes));
    for (const auto& tactic : catalog.shortlist(*orders[i].kind, sizes, Catalog::kAll))
      if (tactic->name == name) orders[i].tactic = tactic;
  });
  std::erase_if(orders, [](const Catalog::Order& order) { return !order.tactic; });
  const std::vector<const Built*> built = catalog.build(orders);
  for (size_t i = 0; i < orders.size(); i++)
    if (built[i]) orders[i].kind->choices.push_back({sizes, built[i]});
}

}  // namespace kiln::cuda
