// libucp, loaded at first use. Linking it would install its signal handlers and patch mmap in every process that
// imports kvtrie.
#pragma once

#include <ucp/api/ucp.h>

#include "common/base/result.h"

// clang-format off
#define KVTRIE_UCP_FUNCTIONS(X)                                                                             \
  X(am_data_release) X(am_recv_data_nbx) X(am_send_nbx) X(config_modify) X(config_read) X(config_release)   \
  X(context_print_info) X(ep_close_nbx) X(ep_create) X(ep_print_info) X(init_version) X(mem_map)            \
  X(mem_unmap) X(request_check_status) X(request_free) X(worker_arm) X(worker_create) X(worker_destroy)     \
  X(worker_get_address) X(worker_get_efd) X(worker_progress) X(worker_release_address)                      \
  X(worker_set_am_recv_handler)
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

// A UCX that is in the process's global scope already is the one that it takes.
Result<const Ucp*> LoadUcp();

}  // namespace kvtrie
