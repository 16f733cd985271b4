// Freeing memory waits for the whole GPU, and so would hang for as long as a collective that is being aborted does.
#pragma once

#include <memory>

namespace kvtrie::cuda {

// An abort is under way for as long as this lives.
std::shared_ptr<void> BeginAbort();

// Lets go of it at once, or else when no abort is under way, which may be never. Any thread may call.
void ReleaseAfterAborts(std::shared_ptr<void> resource);

}  // namespace kvtrie::cuda
