// What every launcher takes: the caller's stream, and scratch that the caller owns.
#pragma once

#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "kernels/cuda/launch/arena.h"
#include "kernels/cuda/launch/errors.h"
#include "kernels/cuda/launch/multiply.h"
#include "kernels/parallel/collective.h"

namespace kvtrie::cuda {

class Multiplier;

// The spans are aligned to Arena::kAlignment, and must last until the stream has done the work.
struct Scratch {
  std::span<uint8_t> device;
  std::span<uint8_t> pinned;
  std::span<uint8_t> blas_workspace;
  Multiplier* multiplier = nullptr;
};

constexpr uint32_t CeilDivide(size_t count, size_t unit) { return static_cast<uint32_t>((count + unit - 1) / unit); }

// It allocates nothing on the GPU, and waits only in Finish and for other ranks. It keeps its first failure, and from
// then on queues nothing but the collectives, which the other ranks wait for. One thread may use it, with the stream's
// device current.
class Queue {
 public:
  Queue(cudaStream_t stream, const Scratch& scratch)
      : stream_(stream), scratch_(scratch), device_(scratch.device), pinned_(scratch.pinned) {}

  // The collective must outlive it.
  void JoinRanks(Collective& collective, Clock::duration timeout) {
    collective_ = &collective;
    timeout_ = timeout;
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_; }
  [[nodiscard]] const Scratch& scratch() const { return scratch_; }
  [[nodiscard]] uint32_t rank() const { return collective_ == nullptr ? 0 : collective_->rank(); }
  [[nodiscard]] uint32_t width() const { return collective_ == nullptr ? 1 : collective_->width(); }

  // A queue that only counts the scratch that launchers would take of this one.
  [[nodiscard]] Queue Rehearsal() const;

  [[nodiscard]] bool live() const { return !rehearsing_ && device_.fits() && pinned_.fits() && status_.ok(); }
  [[nodiscard]] Status status() const;

  template <typename T>
  T* Take(size_t count) {
    return device_.Take<T>(count);
  }

  template <typename T>
  T* TakePinned(size_t count) {
    return pinned_.Take<T>(count);
  }

  template <typename T>
  T* Zeros(size_t count) {
    T* const zeros = Take<T>(count);
    Clear(zeros, count * sizeof(T));
    return zeros;
  }

  template <typename T>
  T* Upload(const std::vector<T>& values) {
    T* const staged = TakePinned<T>(values.size());
    T* const uploaded = Take<T>(values.size());
    if (live()) std::ranges::copy(values, staged);
    Copy(uploaded, staged, values.size() * sizeof(T), cudaMemcpyHostToDevice);
    return uploaded;
  }

  // The result may be read once Finish has succeeded.
  template <typename T>
  std::span<const T> Download(const T* values, size_t count) {
    T* const staged = TakePinned<T>(count);
    Copy(staged, values, count * sizeof(T), cudaMemcpyDeviceToHost);
    return {staged, count};
  }

  void Copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind);
  void Clear(void* memory, size_t bytes);
  void Multiply(const Product& product);

  template <typename Args>
  void Launch(void (*kernel)(Args), dim3 grid, uint32_t threads, std::type_identity_t<Args> args) {
    void* pointer = &args;
    if (live() && grid.x > 0 && grid.y > 0 && grid.z > 0)
      status_ = Checked(cudaLaunchKernel(kernel, grid, dim3(threads), &pointer, 0, stream_), "launch a kernel");
  }

  // As in Collective, but they wait for the stream, up to the timeout. They need JoinRanks.
  void AllGather(void* all, size_t bytes);
  void ReduceScatter(const void* all, void* own, size_t count, Collective::Summand summand);

  // Waits for the stream, even after a failure, though only briefly after that of a collective. Of the launchers, only
  // a lone rank's encoder calls it.
  Status Finish();

  // How much scratch is taken, and the way back there for a queue that has finished.
  struct Level {
    size_t device = 0;
    size_t pinned = 0;
  };
  [[nodiscard]] Level level() const { return {device_.used(), pinned_.used()}; }
  void Rewind(Level level);

  // The larger share that is taken of what the two kinds of scratch had left then. Above one, nothing more is queued.
  [[nodiscard]] double LoadSince(Level level) const;

 private:
  void Await(Status queued);
  void Note(Status status);
  [[nodiscard]] bool MeetsOthers() const { return !rehearsing_ && device_.fits(); }

  cudaStream_t stream_;
  Scratch scratch_;
  Arena device_;
  Arena pinned_;
  Collective* collective_ = nullptr;
  Clock::duration timeout_{};
  std::optional<Deadline> last_wait_;  // Once a collective has failed.
  bool rehearsing_ = false;
  Status status_;
};

}  // namespace kvtrie::cuda
