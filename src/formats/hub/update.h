#pragma once

#include <functional>
#include <optional>
#include <string>

#include "formats/hub/client.h"
#include "formats/hub/download.h"
#include "formats/hub/hub_model.h"

namespace outrider::hub {

// Makes one model whole in the snapshot of the client's commit: small files and headers, the checks, then the weights.
class Update {
 public:
  // Chooses the model's files.
  Update(Client& client, Downloader& downloader, const HubName& name, const FetchOptions& options,
         const Reporter& reporter);

  // If its MTP companion or its mmproj fails, the model does without, unless it `replaces_copy` that is whole.
  ModelFiles run(bool replaces_copy);

 private:
  [[nodiscard]] std::optional<std::string> choose_companion();
  void place_tower();
  void check_stand_ins();
  void with_companion(const std::function<void()>& step);

  Client& client_;
  Downloader& downloader_;
  const std::string& repo_;
  const FetchOptions& options_;
  const Reporter& reporter_;
  ModelFiles model_;
  std::optional<std::string> companion_;
  bool replaces_copy_ = false;
};

}  // namespace outrider::hub
