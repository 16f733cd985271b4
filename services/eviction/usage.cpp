#include "services/eviction/usage.h"

#include "common/base/limits.h"

namespace kvtrie {

Traits Usage::traits() const {
  Traits traits{};
  // A sequel replaces the last block, so a tail does not share the fate of its prompt, and must not blur the lesson.
  if (is_tail) {
    traits.fill(kTraitLevels - 1);
    traits[kSurprisal] = surprisal;
    return traits;
  }
  traits[kTurns] = turns < 4 ? turns : Octave(turns) + 1;
  const int first = turns == 0 ? 16 : 0;
  traits[kAdded] = static_cast<uint8_t>(first + std::min<int>(added, 14));
  traits[kLength] = static_cast<uint8_t>(first + std::min<int>(Octave(prompt_tokens / kBlockTokens), 15));
  traits[kGap] = static_cast<uint8_t>(std::min((gap + 7) / 8, kTraitLevels - 1));
  traits[kUses] = Octave(uses);
  traits[kForks] = Octave(forks);
  traits[kRereads] = Octave(rereads);
  traits[kSurprisal] = surprisal;
  // Nor does a block that several branches share.
  if (forks > 0) traits[kTurns] = traits[kAdded] = traits[kLength] = 15;
  return traits;
}

}  // namespace kvtrie
