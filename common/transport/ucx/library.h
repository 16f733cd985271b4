// libucp, loaded at first use. Linking it would install its signal handlers and patch mmap in every process that
// imports kvtrie.
#pragma once

#include <ucp/api/ucp.h>

#include "common/base/result.h"

// clang-format off
#define KVTRIE_UCP_FUNCTIONS(X)                                                                             \
  X(am_data_release) X(am_recv_data_nbx) X(am_send_nbx) X(config_modify) X(config_read) X(config_release)   \
  X(ep_close_nbx) X(ep_create) X(ep_print_info) X(init_version) X(listener_create) X(listener_destroy)      \
  X(listener_query) X(listener_reject) X(mem_map) X(mem_unmap) X(request_check_status) X(request_free)      \
  X(worker_arm) X(worker_create) X(worker_destroy) X(worker_get_efd) X(worker_progress)                     \
  X(worker_set_am_recv_handler) X(worker_signal)
// clang-format on

namespace kvtrie {

// Each member is the function ucp_NAME.
struct Ucp {
#define KVTRIE_DECLARE(name) decltype(&ucp_##name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  KVTRIE_UCP_FUNCTIONS(KVTRIE_DECLARE)
#undef KVTRIE_DECLARE
  decltype(&ucs_status_string) status_string = nullptr;

  // `action` completes "UCX cannot".
  Status Check(ucs_status_t status, std::string_view action) const {
    return status == UCS_OK ? Status() : Error(Code::kUnavailable, "UCX cannot ", action, ": ", status_string(status));
  }
};

// With memory hooks UCX remembers which memory it has registered for RDMA. The process's first call decides.
Result<const Ucp*> LoadUcp(bool memory_hooks);

}  // namespace kvtrie
