#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <stdexcept>
#include <stop_token>
#include <string>
#include <string_view>

namespace outrider {

// A model file that cannot be used. what() is one printable line, "PATH: problem", whatever the file held.
class FileError : public std::runtime_error {
 public:
  FileError(const std::filesystem::path& path, std::string_view problem);
};

// A whole file, read-only. Its bytes stay where they are when the object is moved.
class MappedFile {
 public:
  // Throws FileError, also for a Git LFS pointer.
  explicit MappedFile(const std::filesystem::path& path);

  [[nodiscard]] std::span<const std::byte> bytes() const { return {data_.get(), size_}; }
  [[nodiscard]] std::string_view text() const { return {reinterpret_cast<const char*>(data_.get()), size_}; }

 private:
  std::shared_ptr<const std::byte> data_;
  std::size_t size_ = 0;
};

// Reading a MappedFile that was truncated meanwhile, or whose disk fails, raises SIGBUS on any thread, where nothing
// can be thrown. After this call the process instead writes `prefix` and the error to stderr, and exits with status 1.
// It takes the signal for the whole process, so only a program's main() should call it.
void exit_when_a_file_is_cut_short(std::string_view prefix);

// Calls madvise() for the pages that lie wholly within the bytes.
void advise_within(std::span<const std::byte> mapped, int advice);
// Brings mapped bytes into the file cache.
void read_ahead(std::span<const std::byte> bytes, const std::stop_token& stop = {});

}  // namespace outrider
