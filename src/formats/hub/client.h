// What Outrider asks of a hub's API.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "formats/hub/hub_name.h"
#include "formats/hub/retries.h"
#include "formats/hub/settings.h"
#include "formats/hub/transfer.h"

namespace outrider::hub {

struct RemoteFile {
  std::string path;
  std::uint64_t size = 0;
  std::string digest;  // empty if withheld
};

// One commit of a repository. Every call throws TransientError, or a line that says why the hub refuses.
class Client {
 public:
  // Looks the revision up and lists its files. With `has_fallback` it gives up soon on a hub that fails.
  Client(Settings settings, HubName name, bool has_fallback, const Reporter& reporter);

  [[nodiscard]] const std::string& commit() const { return commit_; }
  [[nodiscard]] const std::vector<RemoteFile>& files() const { return files_; }
  [[nodiscard]] std::vector<std::string> paths() const;
  // Always with a digest.
  [[nodiscard]] const RemoteFile& file(const std::string& path) const;

  // Gives the sink the whole range, going on after failures. A server that knows no ranges starts again from 0.
  void read(const RemoteFile& file, ByteRange range, const BodySink& sink);

 private:
  void list_hugging_face();
  void list_modelscope();
  [[nodiscard]] std::runtime_error not_a_hub() const;
  [[nodiscard]] std::string address_of(const RemoteFile& file) const;
  // Gives the address of the next page, if there is one.
  std::string get_page(const std::string& url, std::string& body);
  Reply ask(const std::string& url, std::chrono::seconds timeout, ByteRange range, const BodySink& sink);
  void check(const Reply& reply) const;

  Settings settings_;
  HubName name_;
  bool has_fallback_;
  const Reporter& reporter_;
  std::string commit_;
  std::vector<RemoteFile> files_;
};

}  // namespace outrider::hub
