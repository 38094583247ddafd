// Reads a file that may have been removed, replaced or cut short since it was opened.
#pragma once

#include "base/common.h"

namespace kiln {

class FileReader {
 public:
  // Throws InputError if it cannot be opened.
  explicit FileReader(const std::string& path);
  ~FileReader();
  FileReader(const FileReader&) = delete;

  // Whether all of the bytes could be read. Threads and forked children may call it at once.
  bool read(int64_t offset, void* to, int64_t bytes) const;

 private:
  // The count of bytes that one call of the system's read, or 0 if it failed.
  int64_t read_some(int64_t offset, char* to, int64_t bytes) const;

  intptr_t handle_;
};

}  // namespace kiln
