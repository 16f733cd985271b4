// Finds the text that a prompt has in common with a stored segment, through replaced, inserted and deleted tokens.
#pragma once

#include <span>
#include <vector>

#include "client/types/nearness.h"

namespace kvtrie::near {

// Some tokens of a prompt.
struct Excerpt {
  uint32_t begin = 0;
  std::span<const Token> ids;
};

// The runs rise in both. Longer ones are chosen first, as diff does.
std::vector<SharedRun> Align(const Excerpt& own, const Excerpt& stored);

}  // namespace kvtrie::near
