// The one place that says which extensions a client has.
#pragma once

#include "client/api/options.h"
#include "client/extensions/near_duplicates/extension.h"
#include "client/extensions/replay/extension.h"

namespace kvtrie {

inline std::vector<std::shared_ptr<const Extension>> ExtensionsOf(const ClientOptions& options) {
  std::vector<std::shared_ptr<const Extension>> extensions = {near::MakeExtension(options.near_duplicates)};
  if (Replays(options.codec)) extensions.push_back(std::make_shared<const ReplayExtension>());
  return extensions;
}

}  // namespace kvtrie
