#pragma once

#include <vector>

#include "client/lookup/node_client.h"
#include "common/cluster/stamp.h"

namespace kvtrie {

// The stamps that the nodes have proposed in one round trip.
class Stamps {
 public:
  // `cache_groups` names the strands that the node was asked about, as PathOrigin does.
  void Add(const SharedNode& node, std::span<const uint32_t> cache_groups, const v1::LookupResponse& answer);

  // Gives the merged ones to the nodes that proposed others, and waits for none of them.
  void Send() const;

 private:
  struct Proposal {
    SharedNode node;
    uint32_t cache_group = 0;
    ProposedStamp proposed;
  };

  std::vector<Proposal> proposals_;
};

}  // namespace kvtrie
