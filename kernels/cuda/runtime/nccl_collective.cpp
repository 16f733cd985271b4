#include "kernels/cuda/runtime/nccl_collective.h"

#include <thread>

#include "kernels/cuda/launch/errors.h"
#include "kernels/cuda/runtime/nccl_communicator.h"

namespace kvtrie::cuda {
namespace {

// Each takes an SM from the engine while it runs, and buffers for good.
constexpr int kMostChannels = 8;

class NcclCollective final : public Collective {
 public:
  NcclCollective(const Nccl& nccl, int ordinal, uint32_t rank, uint32_t width)
      : nccl_(&nccl), rank_(rank), width_(width), communicator_(nccl, ordinal) {}

  // A blocking call cannot be aborted. NCCL_COMM_BLOCKING overrides our choice, which then keeps only the
  // communicator's thread waiting.
  Status Connect(const ncclUniqueId& id, Deadline deadline) {
    const auto init = [id, nccl = nccl_, rank = static_cast<int>(rank_),
                       width = static_cast<int>(width_)](ncclComm_t& handle) {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      config.maxCTAs = kMostChannels;
      return nccl->init(&handle, width, id, rank, &config);
    };
    return communicator_.Run(init, deadline);
  }

  [[nodiscard]] uint32_t rank() const override { return rank_; }
  [[nodiscard]] uint32_t width() const override { return width_; }

  Status AllGather(void* all, size_t bytes, void* stream, Deadline deadline) override {
    const auto gather = [=, nccl = nccl_, own = static_cast<uint8_t*>(all) + rank_ * bytes](ncclComm_t handle) {
      return nccl->all_gather(own, all, bytes, ncclUint8, handle, static_cast<cudaStream_t>(stream));
    };
    return communicator_.Run(gather, deadline);
  }

  Status ReduceScatter(const void* all, void* own, size_t count, Summand summand, void* stream,
                       Deadline deadline) override {
    const auto sum = [=, nccl = nccl_](ncclComm_t handle) {
      return nccl->reduce_scatter(all, own, count, summand == Summand::kFloat ? ncclFloat32 : ncclUint8, ncclSum,
                                  handle, static_cast<cudaStream_t>(stream));
    };
    return communicator_.Run(sum, deadline);
  }

  // A thread that loads a kernel can hold the driver's lock until our collective ends, and so keep this one inside
  // CUDA. So the communicator's thread watches the deadline too.
  Status Await(void* stream, Deadline deadline) override {
    communicator_.Watch(deadline);
    cudaError_t state = cudaErrorNotReady;
    for (; state == cudaErrorNotReady; std::this_thread::yield()) {
      KVTRIE_RETURN_IF_ERROR(communicator_.status());
      state = cudaStreamQuery(static_cast<cudaStream_t>(stream));
      if (state == cudaErrorNotReady && Passed(deadline)) break;
    }
    communicator_.Note(state == cudaErrorNotReady ? RanksTimedOut() : Checked(state, "finish a collective"));
    // An aborted collective ends too, so only this tells that its bytes are sound.
    return communicator_.Run([](ncclComm_t /*handle*/) { return ncclInProgress; }, deadline);
  }

 private:
  const Nccl* nccl_;
  uint32_t rank_;
  uint32_t width_;
  Communicator communicator_;
};

}  // namespace

Result<Bytes> NewNcclId() {
  const Result<const Nccl*> nccl = Nccl::Open();
  KVTRIE_RETURN_IF_ERROR(nccl.status());
  ncclUniqueId id{};
  KVTRIE_RETURN_IF_ERROR((*nccl)->StatusOf((*nccl)->new_id(&id)));
  Bytes bytes;
  AppendField(bytes, id);
  return bytes;
}

Result<std::shared_ptr<Collective>> ConnectNccl(ByteSpan id, int ordinal, uint32_t rank, uint32_t width,
                                                Deadline deadline) {
  if (id.size() != sizeof(ncclUniqueId))
    return Invalid("a team's id has ", sizeof(ncclUniqueId), " bytes, not ", id.size());
  const Result<const Nccl*> nccl = Nccl::Open();
  KVTRIE_RETURN_IF_ERROR(nccl.status());
  auto collective = std::make_shared<NcclCollective>(**nccl, ordinal, rank, width);
  KVTRIE_RETURN_IF_ERROR(collective->Connect(FieldReader(id).Read<ncclUniqueId>(), deadline));
  return {std::move(collective)};
}

}  // namespace kvtrie::cuda
