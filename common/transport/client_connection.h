#pragma once

#include <map>

#include "common/transport/connection.h"
#include "common/transport/transport.h"

namespace kvtrie {

// The client's end of a direct connection, which carries any number of calls. It must be owned by a shared_ptr, and be
// made on the connection's event loop. Any thread may then call.
class ClientConnection : public std::enable_shared_from_this<ClientConnection> {
 public:
  // `node` is for error messages.
  ClientConnection(std::shared_ptr<Connection> connection, std::string node)
      : connection_(std::move(connection)), node_(std::move(node)) {}

  // On its loop: hands the node's packets to their calls, until the connection ends.
  Task<> Run();

  // As in Transport, and it goes on on the connection's loop. `heard` says whether the sink has been called.
  Task<Status> Fetch(const v1::FetchRequest& request, const Transport::FrameSink& sink, Deadline deadline,
                     const std::stop_token& stop, bool& heard);
  std::unique_ptr<PutStream> BeginPut(const PutOptions& options);

  // It takes no more calls, and ends with the last.
  void Retire();

  [[nodiscard]] bool usable() const { return !retired_; }
  [[nodiscard]] bool refused() const { return refused_; }  // Its credentials no longer count.
  [[nodiscard]] size_t load() const { return load_; }
  [[nodiscard]] EventLoop& loop() const { return *loop_; }

 private:
  struct Call;
  class Handle;
  class Put;

  // These run on the loop.
  Task<Status> Serve();
  Task<Status> ReceiveFrame(Call& call, const Packet& packet);
  Task<Status> ReceiveEnd(Call& call, const Packet& packet);
  void Send(const std::shared_ptr<Call>& call, v1::Label label, SharedBytes body);
  void Forget(Call& call);

  EventLoop* const loop_ = EventLoop::Current();
  const std::shared_ptr<Connection> connection_;
  const std::string node_;
  std::atomic<bool> retired_ = false;
  std::atomic<bool> refused_ = false;
  std::atomic<size_t> load_ = 0;

  // The loop's own.
  std::map<uint32_t, std::shared_ptr<Call>> calls_;
  uint32_t last_call_ = 0;
  Clock::time_point last_used_ = Clock::now();
};

}  // namespace kvtrie
