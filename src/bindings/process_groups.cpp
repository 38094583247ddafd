// Lets engines reach the process groups of torch.distributed.
#include <nanobind/stl/string.h>

#include "bindings/bindings.h"
#include "plan/process_group.h"

namespace kiln::bindings {
namespace {

namespace nb = nanobind;

nb::module_ collectives() { return nb::module_::import_("torch_kiln._pytorch.collectives"); }

class TorchGroup : public ProcessGroup {
 public:
  explicit TorchGroup(std::string name) : name_(std::move(name)) {}

  void on_host(const Collective& c, DType dtype, Flat x, Flat result) const override {
    const nb::gil_scoped_acquire gil;
    auto bytes = [&](Flat flat) {
      return nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(flat.data),
                                               flat.elements * byte_size(dtype), PyBUF_WRITE));
    };
    collectives().attr("on_host")(name_, name_of(c.kind), name_of(c.reduction), long_name(dtype),
                                  bytes(x), bytes(result));
  }

  void* communicator() const override {
    const nb::gil_scoped_acquire gil;
    return PyLong_AsVoidPtr(collectives().attr("communicator")(name_).ptr());
  }

 private:
  std::string name_;
};

}  // namespace

void bind_process_groups() {
  provide_process_groups(
      [](const std::string& name) { return std::make_unique<TorchGroup>(name); });
}

}  // namespace kiln::bindings
