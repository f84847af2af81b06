#include "formats/hub/stand_ins.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <utility>
#include <vector>

#include "formats/gguf.h"
#include "formats/safetensors.h"

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kFirstBytes = std::uint64_t{256} << 10;
constexpr std::uint64_t kMaxHeaderBytes = std::uint64_t{256} << 20;
constexpr std::size_t kMaxLists = 16;
constexpr std::size_t kMaxListBytes = 4096;

fs::filesystem_error cannot_write(const fs::path& path) {
  return {"cannot write", path, std::error_code(errno, std::generic_category())};
}

void write_file(const fs::path& path, std::string_view bytes) {
  if (!(std::ofstream(path, std::ios::binary) << bytes << std::flush)) throw cannot_write(path);
}

// Any other fault is left for the checks to report.
bool ends_in_header(const fs::path& gguf) {
  try {
    const Gguf whole(gguf);
    return false;
  } catch (const TruncatedHeader&) {
    return true;
  } catch (const FileError&) {
    return false;
  }
}

// The loader checks a few short lists of I64, such as the constants of the n-gram hash. A packed checkpoint has
// thousands of `weight_shape`, which it does without.
void add_integer_lists(Client& client, const RemoteFile& file, const fs::path& stand_in) {
  std::vector<ByteRange> ranges;
  try {
    const Safetensors shard(stand_in.parent_path(), {stand_in.filename().string()});
    for (const auto& [name, tensor] : shard.tensors()) {
      if (tensor.type_name != "I64" || tensor.bytes.size() > kMaxListBytes || name.ends_with("weight_shape")) continue;
      const auto begin = static_cast<std::uint64_t>(tensor.bytes.data() - shard.files().front().bytes().data());
      if (ranges.size() < kMaxLists) ranges.push_back({begin, begin + tensor.bytes.size()});
    }
  } catch (const FileError&) {
    return;  // the checks report it
  }
  std::fstream out(stand_in, std::ios::binary | std::ios::in | std::ios::out);
  for (const ByteRange& range : ranges) {
    client.read(file, range, [&](std::uint64_t offset, std::string_view bytes) {
      if (offset + bytes.size() <= range.begin) return;
      out.seekp(static_cast<std::streamoff>(offset)) << bytes;
    });
  }
  if (!out.flush()) throw cannot_write(stand_in);
}

}  // namespace

// The cache's own file system may have no holes, as exFAT has none, and would write out every zero.
StandIns::StandIns(std::string repo) : repo_(std::move(repo)) {
  std::string name = fs::absolute(fs::temp_directory_path()).lexically_normal() / "outrider-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw cannot_write(name);
  root_ = name;
  folder_ = root_ / "model";
}

StandIns::~StandIns() {
  std::error_code ignored;
  fs::remove_all(root_, ignored);
}

fs::path StandIns::make_way(const std::string& path) const {
  fs::path file = folder_ / path;
  fs::create_directories(file.parent_path());
  return file;
}

void StandIns::add_link(const std::string& path, const fs::path& real_file) const {
  fs::create_symlink(real_file, make_way(path));
}

void StandIns::add_name(const std::string& path) const {
  if (!fs::exists(folder_ / path)) write_file(make_way(path), "");
}

bool StandIns::has_header(const std::string& path) const {
  std::string start(sizeof(std::uint64_t) + 1, '\0');
  std::ifstream(folder_ / path, std::ios::binary).read(start.data(), std::ssize(start));
  return path.ends_with(".gguf") ? start.starts_with("GGUF") : start.back() == '{';
}

void StandIns::add_header(Client& client, const RemoteFile& file) const {
  const fs::path stand_in = make_way(file.path);
  const std::uint64_t most = std::min(file.size, kMaxHeaderBytes);
  std::string head;
  const auto extend_to = [&](std::uint64_t size) {
    client.read(file, {head.size(), std::min(size, most)}, [&](std::uint64_t offset, std::string_view bytes) {
      head.resize(offset);
      head += bytes;
    });
    write_file(stand_in, head);
  };
  extend_to(kFirstBytes);
  if (file.path.ends_with(".gguf")) {
    while (head.size() < most && ends_in_header(stand_in)) extend_to(2 * head.size());
  } else if (has_header(file.path)) {
    std::uint64_t json_bytes = 0;
    std::memcpy(&json_bytes, head.data(), sizeof json_bytes);
    if (json_bytes < most) extend_to(sizeof json_bytes + json_bytes);
  }
  fs::resize_file(stand_in, file.size);
  if (!file.path.ends_with(".gguf") && head.find("\"I64\"") != std::string::npos)
    add_integer_lists(client, file, stand_in);
}

void StandIns::run(const std::function<void(const fs::path&)>& check, const std::string& entry) const {
  try {
    check(entry.empty() ? folder_ : folder_ / entry);
  } catch (const std::runtime_error& refusal) {
    std::string text = refusal.what();
    for (std::size_t at = 0; (at = text.find(folder_.native(), at)) != std::string::npos; at += repo_.size()) {
      text.replace(at, folder_.native().size(), repo_);
    }
    throw std::runtime_error(text);
  }
}

}  // namespace outrider::hub
