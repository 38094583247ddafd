// kiln::launch, the op that stands for one launch of a user's kernel.
#include "aten/families.h"

namespace kiln::aten {

void add_user_kernels(Rules& rules) {
  rules.add("kiln.launch", [](const Call& c) {
    Node node;
    node.op = Op::call;
    node.dtype = c.dtype();
    node.shape = {c["length"].size()};
    UserKernel kernel = UserKernel::from_code(c["code"].text());
    kernel.starts_from_last = c["starts_from_last"].flag();
    node.callee = std::move(kernel);
    node.index = c["numbers"].sizes();
    for (const Arg& tensor : c["tensors"].list()) node.in.push_back(tensor.val().node());
    return Val(c.builder(), c.builder().add_node(std::move(node)));
  });
}

}  // namespace kiln::aten
