#pragma once

#include "client/core/extension.h"

namespace kvtrie::near {

// Any client of the predictive codec may meet residuals. Only one that `writes` makes them, and similarity records.
std::shared_ptr<const Extension> MakeExtension(bool writes);

}  // namespace kvtrie::near
