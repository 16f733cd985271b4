// Preloaded under ThreadSanitizer, which cannot see inside gRPC that a batch or a request for a call starts before its
// tag comes out of a queue.
#include <dlfcn.h>
#include <grpc/grpc.h>
#include <sanitizer/tsan_interface.h>

// Programs that tests start need not have the sanitizer.
#pragma weak __tsan_acquire
#pragma weak __tsan_release

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag, void* reserved) {
  static const auto real =
      reinterpret_cast<decltype(&grpc_call_start_batch)>(dlsym(RTLD_NEXT, "grpc_call_start_batch"));
  if (__tsan_release != nullptr && tag != nullptr) __tsan_release(tag);
  return real(call, ops, nops, tag, reserved);
}

grpc_call_error grpc_server_request_registered_call(grpc_server* server, void* registered_method, grpc_call** call,
                                                    gpr_timespec* deadline, grpc_metadata_array* request_metadata,
                                                    grpc_byte_buffer** optional_payload,
                                                    grpc_completion_queue* cq_bound_to_call,
                                                    grpc_completion_queue* cq_for_notification, void* tag_new) {
  static const auto real = reinterpret_cast<decltype(&grpc_server_request_registered_call)>(
      dlsym(RTLD_NEXT, "grpc_server_request_registered_call"));
  if (__tsan_release != nullptr) __tsan_release(tag_new);
  return real(server, registered_method, call, deadline, request_metadata, optional_payload, cq_bound_to_call,
              cq_for_notification, tag_new);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq, gpr_timespec deadline, void* reserved) {
  static const auto real =
      reinterpret_cast<decltype(&grpc_completion_queue_next)>(dlsym(RTLD_NEXT, "grpc_completion_queue_next"));
  const grpc_event event = real(cq, deadline, reserved);
  if (__tsan_acquire != nullptr && event.type == GRPC_OP_COMPLETE) __tsan_acquire(event.tag);
  return event;
}
