#include "base/file_reader.h"

#include "base/paths.h"

#ifdef _WIN32
#define NOMINMAX
#include <windows.h>
#else
#include <fcntl.h>
#include <unistd.h>
#endif

namespace kiln {

#ifdef _WIN32
FileReader::FileReader(const std::string& path)
    : handle_(reinterpret_cast<intptr_t>(CreateFileW(as_path(path).c_str(), GENERIC_READ,
                                                     FILE_SHARE_READ | FILE_SHARE_DELETE, nullptr,
                                                     OPEN_EXISTING, 0, nullptr))) {
  if (handle_ == -1)
    fail<InputError>("cannot read '{}': {}", path, std::system_category().message(GetLastError()));
}

FileReader::~FileReader() { CloseHandle(reinterpret_cast<HANDLE>(handle_)); }

int64_t FileReader::read_some(int64_t offset, char* to, int64_t bytes) const {
  OVERLAPPED place{};
  place.Offset = static_cast<DWORD>(offset);
  place.OffsetHigh = static_cast<DWORD>(offset >> 32);
  DWORD count = 0;
  ReadFile(reinterpret_cast<HANDLE>(handle_), to, static_cast<DWORD>(bytes), &count, &place);
  return count;
}
#else
FileReader::FileReader(const std::string& path)
    : handle_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (handle_ == -1)
    fail<InputError>("cannot read '{}': {}", path, std::system_category().message(errno));
}

FileReader::~FileReader() { close(static_cast<int>(handle_)); }

int64_t FileReader::read_some(int64_t offset, char* to, int64_t bytes) const {
  return std::max<int64_t>(pread(static_cast<int>(handle_), to, bytes, offset), 0);
}
#endif

bool FileReader::read(int64_t offset, void* to, int64_t bytes) const {
  constexpr int64_t kMostAtOnce = 1 << 30;
  for (int64_t done = 0; done < bytes;) {
    const int64_t count = read_some(offset + done, static_cast<char*>(to) + done,
                                    std::min(bytes - done, kMostAtOnce));
    if (count == 0) return false;
    done += count;
  }
  return true;
}

}  // namespace kiln
