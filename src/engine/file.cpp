#include "engine/file.h"

#include "base/digest.h"
#include "base/parallel.h"
#include "engine/json.h"
#include "ir/text.h"

namespace kiln {

const char* const kVersion = KILN_VERSION;

namespace {

constexpr std::string_view kMagic = "\x89KILN\r\n\x1a";
constexpr uint32_t kFormat = 2;  // The newest that is read.
constexpr int64_t kHeaderBytes = 24, kChecksumBytes = 8, kSectionAlignment = 64;
constexpr int64_t kBlockBytes = 4 << 20, kMaxGraphBytes = 64 << 20;

// A file gets the oldest version that has all its syntax, so that older releases can read it.
uint32_t oldest_format_for(std::string_view graph) {
  for (const char* added : {" = grouped_matmul(", " = recurrence(", "\nprogram\n"})
    if (graph.find(added) != graph.npos) return 2;
  return 1;
}

[[noreturn]] void refuse_foreign(std::string_view bytes) {
  auto is = [&](std::string_view start) { return bytes.starts_with(start); };
  if (bytes.empty()) fail<InputError>("it is empty");
  if (is("ftrt") || is("ptrt"))
    fail<InputError>("it is a TensorRT engine. Rebuild it: compile the model again with Kiln");
  if (is("PK\3\4")) fail<InputError>("it is a PyTorch archive. `kiln build` makes an engine of it");
  if (is("version https://git-lfs"))
    fail<InputError>("it is a Git LFS pointer. Run `git lfs pull`");
  if (bytes.substr(0, 8).find("KILN") != bytes.npos)
    fail<InputError>("it is damaged, as by a transfer in text mode");
  fail<InputError>("it is no Kiln engine");
}

[[noreturn]] void refuse_overwritten(const std::string& path) {
  fail<InputError>(
      "'{}' was overwritten after it was opened, and the weights that it held are gone. Load it "
      "again. To update a file that is in use, rename a new one over it",
      path);
}

// Gives the manifest's text and the data.
std::pair<std::string_view, std::string_view> checked_parts(std::string_view bytes) {
  if (bytes.empty() || !kMagic.starts_with(bytes.substr(0, kMagic.size()))) refuse_foreign(bytes);
  if (bytes.size() < kHeaderBytes + kChecksumBytes)
    fail<InputError>("it is truncated: it has only {} bytes", bytes.size());
  if (const auto format = read_number<uint32_t>(&bytes[8]); format > kFormat)
    fail<InputError>("it has format version {}, but Kiln {} reads up to {}. Upgrade Kiln", format,
                     kVersion, kFormat);
  if (const auto length = read_number<uint64_t>(&bytes[16]); length != bytes.size())
    fail<InputError>("it is {}: it has {} bytes, but was written with {}",
                     length > bytes.size() ? "truncated" : "damaged", bytes.size(), length);
  const std::string_view body = bytes.substr(0, bytes.size() - kChecksumBytes);
  if (checksum(body) != read_number<uint64_t>(&bytes[body.size()]))
    fail<InputError>("it is damaged: its checksum does not match");
  const auto manifest_bytes = read_number<uint32_t>(&bytes[12]);
  const int64_t data = round_up(kHeaderBytes + manifest_bytes, kSectionAlignment);
  if (data > std::ssize(body)) fail<InputError>("its manifest does not fit in it");
  return {body.substr(kHeaderBytes, manifest_bytes), body.substr(data)};
}

// Kiln 0.1.0 kept them in the manifest's part for Python.
std::string codings_in(const std::string& python) {
  auto is_wanted = [](int depth, Json::parse_event_t event, const Json& value) {
    return depth <= kMaxJsonDepth &&
           (depth != 1 || event != Json::parse_event_t::key || value == "codings");
  };
  const Json kept = Json::parse(python, is_wanted, false);
  return kept.is_object() ? text_of(kept) : "{}";
}

Json json_of(const cuda::Card& card) {
  return {{"multiprocessors", card.multiprocessors},
          {"l2_bytes", card.l2_bytes},
          {"bandwidth", card.bandwidth},
          {"clock", card.clock},
          {"tensor_rate", card.tensor_rate}};
}

cuda::Card card_in(const Json& json) {
  auto figure = [&](const char* name, int64_t most) {
    const int64_t value = count_in(json.at(name), most);
    if (value == 0) fail<InputError>("its code is for a GPU whose '{}' is 0", name);
    return value;
  };
  constexpr int64_t kSmall = 1 << 16, kLarge = int64_t{1} << 40;
  return {.multiprocessors = static_cast<int>(figure("multiprocessors", kSmall)),
          .l2_bytes = figure("l2_bytes", kLarge),
          .bandwidth = figure("bandwidth", kLarge),
          .clock = static_cast<int>(figure("clock", kSmall)),
          .tensor_rate = static_cast<int>(figure("tensor_rate", kSmall))};
}

// Collects a file's bytes into blocks, and appends the checksum.
class Writer {
 public:
  explicit Writer(const std::function<void(std::string_view)>& sink) : sink_(sink) {}

  void write(const Stored& x) {
    Address start = x.fetch ? x.fetch() : x.address;
    for (int64_t done = 0; done < x.bytes;) {
      const int64_t used = std::ssize(block_), count = std::min(x.bytes - done, kBlockBytes - used);
      block_.resize(used + count);
      x.machine->copy(block_.data() + used, start + done, count, nullptr);
      x.machine->wait(nullptr);
      done += count;
      if (block_.size() == kBlockBytes) flush();
    }
    // A block is a multiple of the alignment.
    block_.resize(round_up(std::ssize(block_), kSectionAlignment));
    if (block_.size() == kBlockBytes) flush();
  }

  void finish() {
    if (!block_.empty()) flush();
    append_number(block_, digest(digests_));
    sink_(block_);
  }

 private:
  void flush() {
    append_number(digests_, digest(block_));
    sink_(block_);
    block_.clear();
  }

  const std::function<void(std::string_view)>& sink_;
  std::string block_, digests_;
};

Stored stored(std::string_view bytes) {
  return {&Machine::host(), reinterpret_cast<Address>(const_cast<char*>(bytes.data())),
          std::ssize(bytes)};
}

}  // namespace

uint64_t checksum(std::string_view bytes) {
  std::vector<uint64_t> digests(ceil_div(std::ssize(bytes), kBlockBytes));
  parallel_for(std::ssize(digests), hardware_threads(),
               [&](int64_t k) { digests[k] = digest(bytes.substr(k * kBlockBytes, kBlockBytes)); });
  return digest({reinterpret_cast<const char*>(digests.data()), digests.size() * sizeof(uint64_t)});
}

std::vector<Port> stored_ports(const Signature& signature, const Ints& state) {
  return joined(signature.weights,
                mapped(state, [&](int64_t k) { return signature.inputs.at(k); }));
}

int64_t bytes_of(const Port& port) {
  const std::optional<int64_t> bytes = (numel(port.shape) * byte_size(port.dtype)).constant();
  if (!bytes || port.size) fail<InputError>("'{}' has no fixed shape", port.name);
  return *bytes;
}

std::shared_ptr<EngineFile> EngineFile::open(const std::string& path) {
  auto file = std::make_shared<EngineFile>();
  const std::string_view bytes = file->mapping_.emplace(path).bytes();
  file->reader_.emplace(path);
  file->path_ = path;
  if (bytes.size() >= kChecksumBytes)
    file->checksum_ = read_number<uint64_t>(&bytes[bytes.size() - kChecksumBytes]);
  try {
    file->read(bytes);
  } catch (const Error& error) {
    fail<InputError>("cannot load '{}': {}", path, error.what());
  }
  return file;
}

void EngineFile::require_unchanged() const {
  if (!reader_) return;
  uint64_t last = 0;
  const int64_t offset = std::ssize(mapping_->bytes()) - kChecksumBytes;
  if (!reader_->read(offset, &last, kChecksumBytes) || last != checksum_) refuse_overwritten(path_);
}

EngineFile::Snapshot EngineFile::snapshot() const {
  if (!reader_) return {tensors};
  const int64_t bytes = std::ssize(mapping_->bytes()) - kChecksumBytes;
  Snapshot copy{tensors, Machine::host().allocate(bytes)};
  const std::string_view body(reinterpret_cast<const char*>(copy.memory.get()), bytes);
  if (!reader_->read(0, copy.memory.get(), bytes) || checksum(body) != checksum_)
    refuse_overwritten(path_);
  const Address start = stored(mapping_->bytes()).address;
  for (Source& x : copy.tensors)
    if (x.address) x = {copy.memory.get() + (x.address - start), true};
  return copy;
}

std::shared_ptr<EngineFile> EngineFile::from_bytes(std::string_view bytes,
                                                   std::shared_ptr<const void> owner) {
  auto file = std::make_shared<EngineFile>();
  file->owner_ = std::move(owner);
  try {
    file->read(bytes);
  } catch (const Error& error) {
    fail<InputError>("cannot load this as an engine: {}", error.what());
  }
  return file;
}

void EngineFile::read(std::string_view bytes) {
  const auto parts = checked_parts(bytes);
  const std::string_view data = parts.second;
  auto section = [&](const Json& place) {
    const int64_t offset = count_in(place.at(0), std::ssize(data));
    return data.substr(offset, count_in(place.at(1), std::ssize(data) - offset));
  };
  read_json(parts.first, "its manifest", [&](const Json& json) {
    Manifest& m = manifest;
    json.at("producer").get_to(m.producer);
    json.at("python").get_to(m.python);
    json.at("outputs").get_to(m.outputs);
    m.optimization_level = static_cast<int>(count_in(json.at("optimization_level"), 5));
    for (const Json& profile : json.at("profiles").get_ref<const Json::array_t&>()) {
      auto& sizes = m.profiles.emplace_back();
      for (const auto& [symbol, size] : profile.get_ref<const Json::object_t&>())
        sizes[symbol] = count_in(size, kMaxSize);
    }
    for (DType type : {DType::f16, DType::bf16})
      if (json.at("precision") == long_name(type)) m.precision = type;
    if (!m.precision && !json.at("precision").is_null())
      fail<InputError>("it asks for a precision that this Kiln lacks. Upgrade Kiln");

    const std::string_view text = section(json.at("graph"));
    if (text.size() > kMaxGraphBytes)
      fail<InputError>("its graph has {} bytes, but at most {} are read", text.size(),
                       kMaxGraphBytes);
    graph = parse(m.graph = text);
    signature = Signature(graph);
    m.state = counts_in(json.at("state"), std::ssize(signature.inputs) - 1);
    if (std::set(m.state.begin(), m.state.end()).size() != m.state.size())
      fail<InputError>("it lists an input as state twice");
    const std::vector<Port> ports = stored_ports(signature, m.state);
    if (m.outputs.size() != signature.outputs.size() || json.at("tensors").size() != ports.size())
      fail<InputError>("its manifest does not fit its graph");
    for (const Port& port : ports) {
      const Json& place = json.at("tensors").at(tensors.size());
      const int64_t wanted = bytes_of(port);
      Source& source = tensors.emplace_back(Source{nullptr, true, mapping_ ? &*mapping_ : nullptr});
      if (place.is_null()) continue;
      if (std::ssize(section(place)) != wanted)
        fail<InputError>("the bytes of '{}' do not fit its shape", port.name);
      source.address = stored(section(place)).address;
    }
    for (const auto& [name, list] : json.at("names").get_ref<const Json::object_t&>())
      m.names[name] = counts_in(list, std::ssize(ports) - 1);

    m.refit = json.contains("refit") ? text_of(json.at("refit")) : codings_in(m.python);
    refit_rules = RefitRules::parse(m.refit);

    int64_t room = std::ssize(data);
    for (const Json& entry : json.at("code").get_ref<const Json::array_t&>()) {
      cuda::Code& code = m.code.emplace_back();
      entry.at("arch").get_to(code.arch);
      if (entry.contains("card")) code.card = card_in(entry.at("card"));
      entry.at("tactics").get_to(code.tactics);
      code.toolkit = static_cast<int>(count_in(entry.at("toolkit"), 1000));
      for (const auto& [key, place] : entry.at("kernels").get_ref<const Json::object_t&>())
        if ((room -= std::ssize(code.kernels[key] = section(place))) < 0)
          fail<InputError>("its kernels overlap");
    }
  });
}

void write_engine_file(const Manifest& m, std::span<const Stored> tensors,
                       const std::function<void(std::string_view)>& sink) {
  std::vector<Stored> sections;
  std::map<std::tuple<Machine*, Address, int64_t>, int64_t> offsets;
  int64_t data_bytes = 0;
  auto place = [&](const Stored& x) -> Json {
    if (!x.machine) return nullptr;
    const auto [known, is_new] = offsets.try_emplace({x.machine, x.address, x.bytes}, data_bytes);
    if (is_new) data_bytes += round_up(sections.emplace_back(x).bytes, kSectionAlignment);
    return Json::array({known->second, x.bytes});
  };
  Json json;
  json["producer"] = m.producer;
  json["python"] = m.python;
  json["outputs"] = m.outputs;
  json["optimization_level"] = m.optimization_level;
  json["precision"] = m.precision ? Json(long_name(*m.precision)) : Json();
  json["profiles"] = m.profiles;
  json["graph"] = place(stored(m.graph));
  json["state"] = m.state;
  json["names"] = m.names;
  read_json(m.refit, "the rules for a refit", [&](const Json& rules) { json["refit"] = rules; });
  json["code"] = Json::array();
  for (const cuda::Code& code : m.code) {
    Json& entry = json["code"].emplace_back();
    entry["arch"] = code.arch;
    if (code.card) entry["card"] = json_of(*code.card);
    entry["toolkit"] = code.toolkit;
    entry["tactics"] = code.tactics;
    entry["kernels"] = Json::object();
    for (const auto& [key, image] : code.kernels) entry["kernels"][key] = place(stored(image));
  }
  json["tensors"] = mapped(tensors, place);

  const std::string text = text_of(json);
  if (text.size() > kMaxJsonBytes || m.graph.size() > kMaxGraphBytes)
    fail<Unsupported>("a file holds at most {} bytes of graph and {} of manifest, not {} and {}",
                      kMaxGraphBytes, kMaxJsonBytes, m.graph.size(), text.size());
  std::string head(kMagic);
  append_number(head, oldest_format_for(m.graph));
  append_number(head, static_cast<uint32_t>(text.size()));
  append_number(head, round_up(kHeaderBytes + std::ssize(text), kSectionAlignment) + data_bytes +
                          kChecksumBytes);
  Writer writer(sink);
  writer.write(stored(head += text));
  for (const Stored& section : sections) writer.write(section);
  writer.finish();
}

}  // namespace kiln
