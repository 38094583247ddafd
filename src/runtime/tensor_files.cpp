// NumPy's .npy, and safetensors.
#include <charconv>

#include "base/digest.h"
#include "base/system.h"
#include "engine/json.h"
#include "runtime/host_tensors.h"

namespace kiln::runtime {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr size_t kMaxRank = 64;

struct Spelling {
  DType dtype;
  std::string_view npy, safetensors;
  bool is_complex = false;
};
constexpr Spelling kSpellings[] = {
    {DType::b8, "b1", "BOOL"},        {DType::u8, "u1", "U8"},
    {DType::i8, "i1", "I8"},          {DType::i16, "i2", "I16"},
    {DType::i32, "i4", "I32"},        {DType::i64, "i8", "I64"},
    {DType::f16, "f2", "F16"},        {DType::bf16, "none", "BF16"},
    {DType::f32, "f4", "F32"},        {DType::f64, "f8", "F64"},
    {DType::e4m3, "none", "F8_E4M3"}, {DType::e5m2, "none", "F8_E5M2"},
    {DType::f32, "c8", "C64", true},  {DType::f64, "c16", "C128", true}};

const Spelling& spelling_of(DType dtype) {
  return *std::ranges::find(kSpellings, dtype, &Spelling::dtype);
}

Tensor tensor_in(std::string_view data, std::string_view Spelling::* format, std::string_view type,
                 const Ints& shape, bool is_column_major, const std::string& what) {
  const auto* spelling = std::ranges::find(kSpellings, type, format);
  if (spelling == std::end(kSpellings))
    fail<InputError>("{} has the dtype '{:.20}', which Kiln does not read", what, type);
  if (shape.size() > kMaxRank) fail<InputError>("{} has more than {} axes", what, kMaxRank);
  Tensor x{spelling->dtype, shape, const_cast<char*>(data.data())};
  Ints order = sequence(0, std::ssize(shape));
  std::ranges::reverse(order);
  if (spelling->is_complex) {
    order.push_back(std::ssize(shape));
    x.shape.push_back(2);
  }
  validate(x, what);
  if (x.bytes() != std::ssize(data))
    fail<InputError>("{} has {} bytes of data, but its shape needs {}", what, data.size(),
                     x.bytes());
  if (is_column_major) x.strides = strides_for(x.shape, order);
  return x;
}

Tensor parse_npy(std::string_view bytes) {
  const size_t start = bytes.size() > 6 && bytes[6] == 1 ? 10 : 12;
  if (bytes.size() < start) fail<InputError>("it is truncated");
  const size_t length =
      start == 10 ? read_number<uint16_t>(&bytes[8]) : read_number<uint32_t>(&bytes[8]);
  if (length > bytes.size() - start) fail<InputError>("it is truncated");
  // The header is a Python dict: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
  auto field = [header = bytes.substr(start, length)](std::string_view key, char last) {
    const size_t first = header.find_first_not_of("'\": (", header.find(':', header.find(key)));
    if (first == header.npos) fail<InputError>("its header lacks '{}'", key);
    return header.substr(first, header.find_first_of(std::string{last, '"'}, first) - first);
  };
  Ints shape;
  for (std::string_view rest = field("shape", ')'); !rest.empty() && shape.size() <= kMaxRank;) {
    const auto read = std::from_chars(rest.data(), rest.data() + rest.size(), shape.emplace_back());
    if (read.ec != std::errc()) fail<InputError>("its header has an invalid shape");
    rest.remove_prefix(
        std::min(rest.find_first_not_of("L, ", read.ptr - rest.data()), rest.size()));
  }
  const std::string_view type = field("descr", '\'');
  if (type.size() < 2 || type[0] == '[' || type[1] == 'O')
    fail<InputError>("it holds records or Python objects, not an array of numbers");
  Tensor x = tensor_in(bytes.substr(start + length), &Spelling::npy, type.substr(1), shape,
                       field("fortran_order", ',').starts_with("True"), "the array");
  if (type[0] != '>') return x;
  Tensor swapped = empty_on_host(x.dtype, x.shape);
  copy_elements(swapped, x);
  for (auto *at = static_cast<char*>(swapped.data), *end = at + x.bytes(); at < end;)
    at = (std::reverse(at, at + byte_size(x.dtype)), at + byte_size(x.dtype));
  return swapped;
}

NamedTensors parse_safetensors(std::string_view bytes) {
  const auto length = read_number<uint64_t>(&bytes.front());
  if (length > bytes.size() - 8) fail<InputError>("it is truncated");
  const std::string_view data = bytes.substr(8 + length);
  NamedTensors tensors;
  read_json(bytes.substr(8, length), "its header", [&](const Json& json) {
    for (const auto& [name, entry] : json.get_ref<const Json::object_t&>()) {
      if (name == "__metadata__") continue;
      const int64_t end = count_in(entry.at("data_offsets").at(1), INT64_MAX);
      if (end > std::ssize(data)) fail<InputError>("it is truncated");
      const int64_t first = count_in(entry.at("data_offsets").at(0), end);
      tensors[name] = tensor_in(data.substr(first, end - first), &Spelling::safetensors,
                                entry.at("dtype").get_ref<const std::string&>(),
                                counts_in(entry.at("shape"), INT64_MAX), false, "'" + name + "'");
    }
  });
  return tensors;
}

}  // namespace

NamedTensors parse_tensors(std::string_view bytes) {
  if (bytes.starts_with(kNpyMagic)) return {{"", parse_npy(bytes)}};
  if (bytes.size() > 8 && bytes[8] == '{') return parse_safetensors(bytes);
  fail<InputError>("it is {}. Save it with numpy.save or as safetensors",
                   bytes.empty()                 ? "empty"
                   : bytes.starts_with("PK\3\4") ? "a zip archive, as of numpy.savez or torch.save"
                                                 : "neither .npy nor safetensors");
}

NamedTensors read_tensors(const std::string& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  try {
    NamedTensors tensors = parse_tensors(file->bytes());
    for (auto& [name, x] : tensors)
      if (!x.owner) x.owner = file;
    return tensors;
  } catch (const InputError& error) {
    fail<InputError>("cannot read '{}': {}", path, error.what());
  }
}

std::string npy_header(const Tensor& x) {
  std::string dict = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                 byte_size(x.dtype) > 1 ? '<' : '|', spelling_of(x.dtype).npy,
                                 fmt::join(x.shape, ", "), x.shape.size() == 1 ? "," : "");
  dict.resize(round_up(std::ssize(dict) + 11, 64) - 11, ' ');
  std::string header = std::string(kNpyMagic) + '\1' + '\0';
  append_number(header, static_cast<uint16_t>(dict.size() + 1));
  return header + dict + '\n';
}

std::string safetensors_header(const NamedTensors& tensors) {
  std::vector<std::string> entries;
  for (int64_t at = 0; const auto& [name, x] : tensors) {
    entries.push_back(fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                                  json_quoted(name), spelling_of(x.dtype).safetensors,
                                  fmt::join(x.shape, ","), at, at + x.bytes()));
    at += x.bytes();
  }
  std::string text = fmt::format("{{{}}}", fmt::join(entries, ",")), header;
  text.resize(round_up(std::ssize(text), 8), ' ');
  append_number<uint64_t>(header, text.size());
  return header + text;
}

std::string json_quoted(const std::string& text) { return text_of(text); }

}  // namespace kiln::runtime
