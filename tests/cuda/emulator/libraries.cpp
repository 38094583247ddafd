// Stand-ins for cuBLASLt and cuDNN. They compute what the manuals say, slowly, and refuse what the
// manuals forbid.
#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <vector>

#include "stream.h"
#include "threads.h"

extern "C" {
#include "cuda/vendor/cublaslt_api.h"
#include "cuda/vendor/cudnn_api.h"
}

namespace {

using Ints = std::vector<int64_t>;
constexpr int64_t kWorkspace = 1000;

void require(bool holds, const char* rule) {
  if (!holds) emulator::trap(rule);
}

struct Attributes {
  std::map<int, std::vector<char>> values;

  void set(int name, const void* from, size_t bytes) {
    values[name].assign(static_cast<const char*>(from), static_cast<const char*>(from) + bytes);
  }
  template <class T>
  std::vector<T> all(int name) const {
    const std::vector<char>& bytes = values.at(name);
    std::vector<T> result(bytes.size() / sizeof(T));
    std::memcpy(result.data(), bytes.data(), bytes.size());
    return result;
  }
  template <class T>
  T one(int name, T otherwise = {}) const {
    if (!values.contains(name)) return otherwise;
    require(values.at(name).size() == sizeof(T), "an attribute has the wrong size");
    return all<T>(name)[0];
  }
};

// Types are numbered as in both libraries, but for bfloat16, which is all that is left.
struct Array {
  const void* base;
  int type;
  bool tf32 = false;

  int size() const { return type == 0 ? 4 : type == 1 ? 8 : 2; }
  template <class T>
  T& at(int64_t i) const {
    return static_cast<T*>(const_cast<void*>(base))[i];
  }
  double get(int64_t i) const {
    if (type == 0) return std::bit_cast<float>(at<uint32_t>(i) & (tf32 ? 0xffffe000 : ~0u));
    if (type == 1) return at<double>(i);
    return type == 2 ? emulator::from_half(at<uint16_t>(i))
                     : std::bit_cast<float>(at<uint16_t>(i) << 16);
  }
  void put(int64_t i, double x) const {
    const auto bits = std::bit_cast<uint32_t>(static_cast<float>(x));
    if (type == 0) at<uint32_t>(i) = bits;
    if (type == 1) at<double>(i) = x;
    if (type == 2) at<uint16_t>(i) = emulator::to_half(x);
    if (type > 2) at<uint16_t>(i) = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

bool is_aligned(const void* address, size_t bytes) {
  return reinterpret_cast<size_t>(address) % bytes == 0;
}

template <class T>
cublasStatus_t create(T** to, T* made) {
  *to = made;
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

struct cublasLtContext : emulator::Owned {};
struct cublasLtMatmulPreferenceOpaque_t : Attributes {};
struct cublasLtMatmulDescOpaque_t : Attributes {
  cublasComputeType_t sums;
  cudaDataType_t scale;
};
struct cublasLtMatrixLayoutOpaque_t : Attributes {
  cudaDataType_t type;
  int64_t rows, columns, pitch;

  int batches() const { return one<int32_t>(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1); }
  int64_t step() const { return one<int64_t>(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET); }
};

#define DESCRIPTOR(Name, Attribute)                                                              \
  cublasStatus_t Name##Destroy(Name##_t x) {                                                     \
    delete x;                                                                                    \
    return CUBLAS_STATUS_SUCCESS;                                                                \
  }                                                                                              \
  cublasStatus_t Name##SetAttribute(Name##_t x, Attribute name, const void* from, size_t size) { \
    x->set(name, from, size);                                                                    \
    return CUBLAS_STATUS_SUCCESS;                                                                \
  }
DESCRIPTOR(cublasLtMatmulDesc, cublasLtMatmulDescAttributes_t)
DESCRIPTOR(cublasLtMatrixLayout, cublasLtMatrixLayoutAttribute_t)
DESCRIPTOR(cublasLtMatmulPreference, cublasLtMatmulPreferenceAttributes_t)

size_t cublasLtGetVersion() { return 130100; }
const char* cublasLtGetStatusString(cublasStatus_t) { return "refused in emulation"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* to) { return create(to, new cublasLtContext); }
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* to) {
  return create(to, new cublasLtMatmulPreferenceOpaque_t);
}
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* to, cublasComputeType_t sums,
                                        cudaDataType_t scale) {
  return create(to, new cublasLtMatmulDescOpaque_t{{}, sums, scale});
}
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* to, cudaDataType_t type,
                                          uint64_t rows, uint64_t columns, int64_t pitch) {
  require(rows > 0 && columns > 0 && pitch >= int64_t(rows), "a matrix's layout is invalid");
  return create(to,
                new cublasLtMatrixLayoutOpaque_t{{}, type, int64_t(rows), int64_t(columns), pitch});
}

// The algorithm remembers the alignments that it was promised. There is none for 13 columns.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t* best, int* found) {
  for (int k = 0; k < 4; k++)
    best->algo.data[k] =
        preference->one<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + k, 256);
  best->workspaceSize = std::min<size_t>(
      kWorkspace, preference->one<uint64_t>(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES));
  *found = d->columns != 13;
  return best->state = CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t la,
                              const void* b, cublasLtMatrixLayout_t lb, const void* beta,
                              const void* c, cublasLtMatrixLayout_t lc, void* d,
                              cublasLtMatrixLayout_t ld, const cublasLtMatmulAlgo_t* algo,
                              void* workspace, size_t bytes, CUstream stream) {
  handle->check("a cuBLASLt handle");
  for (int k = 0; auto [base, x] : {std::pair{a, la}, {b, lb}, {c, lc}, {d, ld}}) {
    const int64_t size = Array{base, x->type}.size(), wanted = algo->data[k++];
    require(is_aligned(base, wanted) && (x->columns == 1 || x->pitch * size % wanted == 0) &&
                x->step() * size % wanted == 0 && x->batches() == ld->batches(),
            "a matrix is not as promised");
  }
  const bool doubles = la->type == CUDA_R_64F;
  require(operation->one<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T &&
              la->rows == lb->rows && la->columns == ld->rows && lb->columns == ld->columns,
          "the shapes differ");
  require(la->type == lb->type && (ld->type == la->type || ld->type == CUDA_R_32F) &&
              doubles == (operation->sums == CUBLAS_COMPUTE_64F) && doubles == operation->scale,
          "the types differ");
  require(Array{alpha, operation->scale}.get(0) == 1 && Array{beta, operation->scale}.get(0) == 0,
          "alpha or beta is wrong");
  const bool tf32 = operation->sums == CUBLAS_COMPUTE_32F_FAST_TF32;
  const bool adds =
      operation->one<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE) == CUBLASLT_EPILOGUE_BIAS;
  const Array x{a, la->type, tf32}, y{b, lb->type, tf32}, z{d, ld->type},
      bias{operation->one<void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER), ld->type};
  require(is_aligned(workspace, 256) && is_aligned(bias.base, 16), "a pointer is misaligned");
  emulator::enqueue(stream, [=, la = *la, lb = *lb, ld = *ld] {
    std::memset(workspace, 0xff, bytes);
    for (int batch = 0; batch < ld.batches(); batch++) {
      const int64_t from_a = batch * la.step(), from_b = batch * lb.step(), to = batch * ld.step();
      for (int64_t i = 0; i < ld.rows * ld.columns; i++) {
        const int64_t row = i % ld.rows, column = i / ld.rows;
        double sum = adds ? bias.get(row) : 0;
        for (int64_t k = 0; k < la.rows; k++)
          sum += x.get(from_a + row * la.pitch + k) * y.get(from_b + column * lb.pitch + k);
        z.put(to + column * ld.pitch + row, sum);
      }
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}

struct cudnnContext : emulator::Owned {
  CUstream stream = nullptr;
};

namespace {

// The heuristics give an engine with each of these notes, and then one with none.
constexpr cudnnBackendNumericalNote_t kNotes[] = {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
                                                  CUDNN_NUMERICAL_NOTE_TENSOR_CORE};

struct Descriptor : Attributes {
  bool is_final = false;
  int engine = 0;

  const Descriptor& operator[](int name) const {
    const Descriptor* part = one<Descriptor*>(name);
    require(part && part->is_final, "a descriptor is missing or not finalized");
    return *part;
  }
};

Descriptor& from(cudnnBackendDescriptor_t x) { return *static_cast<Descriptor*>(x); }

struct Tensor : Array {
  Tensor(const Descriptor& x, const Descriptor& pointers, bool tf32)
      : Array{nullptr, x.one<int>(CUDNN_ATTR_TENSOR_DATA_TYPE), tf32},
        shape(x.all<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS)),
        strides(x.all<int64_t>(CUDNN_ATTR_TENSOR_STRIDES)) {
    const Ints ids = pointers.all<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    base =
        pointers.all<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)
            .at(std::ranges::find(ids, x.one<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID)) - ids.begin());
    require(is_aligned(base, x.one<int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)), "misaligned");
  }
  // Steps through the axes from `first` on. False after the last element.
  bool next(Ints& index, size_t first) const {
    for (size_t k = shape.size(); k-- > first; index[k] = 0)
      if (++index[k] < shape[k]) return true;
    return false;
  }
  // Negative outside of the tensor.
  int64_t offset(const Ints& index) const {
    int64_t sum = 0;
    for (size_t k = 0; k < shape.size(); k++) {
      if (index[k] < 0 || index[k] >= shape[k]) return -1;
      sum += index[k] * strides[k];
    }
    return sum;
  }
  Ints shape, strides;
};

void convolve(const Tensor& x, const Tensor& w, const Tensor& y, const Descriptor& window) {
  const Ints stride = window.all<int64_t>(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES),
             dilation = window.all<int64_t>(CUDNN_ATTR_CONVOLUTION_DILATIONS),
             before = window.all<int64_t>(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS),
             after = window.all<int64_t>(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS);
  for (size_t k = 0; k < stride.size(); k++) {
    const int64_t room = x.shape[k + 2] + before[k] + after[k] - (w.shape[k + 2] - 1) * dilation[k];
    require(y.shape[k + 2] == 1 + (room - 1) / stride[k], "the result's shape is wrong");
  }
  const int64_t columns = y.shape[1] / (x.shape[1] / w.shape[1]);
  Ints out(y.shape.size()), tap = out, in = out;
  do {
    double sum = 0;
    std::tie(in[0], tap[0]) = std::tie(out[0], out[1]);
    do {
      in[1] = out[1] / columns * w.shape[1] + tap[1];
      for (size_t k = 0; k < stride.size(); k++)
        in[k + 2] = out[k + 2] * stride[k] + tap[k + 2] * dilation[k] - before[k];
      if (const int64_t at = x.offset(in); at >= 0) sum += x.get(at) * w.get(w.offset(tap));
    } while (w.next(tap, 1));
    y.put(y.offset(out), sum);
  } while (y.next(out, 0));
}

}  // namespace

size_t cudnnGetVersion() { return 91900; }
const char* cudnnGetErrorString(cudnnStatus_t) { return "refused in emulation"; }
cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new cudnnContext;
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, CUstream stream) {
  handle->check("a cuDNN handle");
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, void** made) {
  *made = new Descriptor;
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t x) {
  delete &from(x);
  return CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t x) {
  from(x).is_final = true;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t x, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  const bool is_small = type == CUDNN_TYPE_DATA_TYPE || type == CUDNN_TYPE_FLOAT ||
                        type == CUDNN_TYPE_CONVOLUTION_MODE || type == CUDNN_TYPE_HEUR_MODE;
  require(!from(x).is_final, "a finalized descriptor is changed");
  from(x).set(name, values, count * (is_small ? 4 : 8));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t raw,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, int64_t wanted, int64_t* found,
                                       void* to) {
  const Descriptor& x = from(raw);
  require(x.is_final, "a descriptor is read before it is finalized");
  *found = name == CUDNN_ATTR_ENGINEHEUR_RESULTS      ? std::size(kNotes) + 1
           : name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE ? x.engine < std::ssize(kNotes)
                                                      : name != CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE;
  for (int k = 0; k < std::min(wanted, *found); k++) {
    if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
      *static_cast<cudnnBackendNumericalNote_t*>(to) = kNotes[x.engine];
    } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
      *static_cast<int64_t*>(to) = kWorkspace;
    } else {
      (*static_cast<Descriptor**>(to)[k] = x).engine += k;
    }
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t pointers) {
  handle->check("a cuDNN handle");
  const Descriptor& chosen = from(plan)[CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG];
  const Descriptor& op =
      chosen[CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH][CUDNN_ATTR_OPERATIONGRAPH_OPS];
  require(chosen.engine > 0, "the engine's results do not repeat");
  const Tensor x(op[CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X], from(pointers),
                 chosen.engine == 1),
      w(op[CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W], from(pointers), chosen.engine == 1),
      y(op[CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y], from(pointers), false);
  require(x.shape.size() >= 4, "a convolution has too few axes");
  require(x.type == w.type && x.type == y.type, "the types differ");
  void* workspace = from(pointers).one<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  emulator::enqueue(handle->stream,
                    [=, window = op[CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC]] {
                      std::memset(workspace, 0xff, kWorkspace);
                      convolve(x, w, y, window);
                    });
  return CUDNN_STATUS_SUCCESS;
}
