#include "engine/checkpoints.h"

#include <charconv>

#include "base/paths.h"
#include "base/system.h"
#include "engine/json.h"

namespace kiln {
namespace {

using Paths = std::vector<std::string>;

Paths files_ending_in(const fs::path& folder, std::string_view suffix) {
  Paths found;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error))
    if (as_text(entry.path()).ends_with(suffix)) found.push_back(as_text(entry.path()));
  if (error) fail<InputError>("cannot read '{}': {}", as_text(folder), error.message());
  std::ranges::sort(found);
  return found;
}

Paths shards_in_index(const std::string& index) {
  std::set<std::string> names;
  const std::string what = fmt::format("the index '{}'", index);
  read_json(MappedFile(index).bytes(), what.c_str(), [&](const Json& json) {
    for (const Json& name : json.at("weight_map")) names.insert(name.get<std::string>());
  });
  return mapped(names, [&](const std::string& name) {
    const fs::path shard = as_path(index).parent_path() / as_path(name);
    if (std::error_code ignored; !fs::is_regular_file(shard, ignored))
      fail<InputError>("{} names the shard '{}', which is not there", what, name);
    return as_text(shard);
  });
}

// 3 for model-00001-of-00003.safetensors, and 0 for a name without a count.
size_t count_of_shards(const std::string& path) {
  constexpr std::string_view kMark = "-of-";
  const std::string name = as_text(as_path(path).filename());
  size_t count = 0;
  if (const size_t at = name.rfind(kMark); at != name.npos)
    std::from_chars(name.data() + at + kMark.size(), name.data() + name.size(), count);
  return count;
}

}  // namespace

Paths checkpoint_files(const std::string& path) {
  if (std::error_code ignored; !fs::is_directory(as_path(path), ignored))
    return path.ends_with(".json") ? shards_in_index(path) : Paths{path};

  const Paths indexes = files_ending_in(as_path(path), ".safetensors.index.json");
  if (indexes.size() > 1)
    fail<InputError>("'{}' holds several checkpoints. Name one of '{}'", path,
                     fmt::join(indexes, "', '"));
  if (indexes.size() == 1) return shards_in_index(indexes[0]);

  Paths files = files_ending_in(as_path(path), ".safetensors");
  if (files.empty()) fail<InputError>("the folder '{}' holds no safetensors file", path);
  for (const std::string& file : files)
    if (const size_t count = count_of_shards(file); count > files.size())
      fail<InputError>("'{}' is one of {} shards, but its folder holds {}", file, count,
                       files.size());
  return files;
}

}  // namespace kiln
