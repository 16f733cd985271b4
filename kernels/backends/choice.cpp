#include "kernels/backends/choice.h"

#include "kernels/backends/scalar/scalar_backend.h"
#ifdef KVTRIE_HAVE_SIMD
#include "kernels/backends/simd/simd_backend.h"
#endif

namespace kvtrie {

std::vector<const Backend*> AvailableBackends() {
  std::vector<const Backend*> backends;
#ifdef KVTRIE_HAVE_SIMD
  backends = SimdBackends();
#endif
  backends.push_back(&ScalarBackend());
  return backends;
}

Result<const Backend*> ChooseBackend(std::string_view name) {
  std::string names;
  for (const Backend* backend : AvailableBackends()) {
    if (name.empty() || name == backend->name()) return backend;
    names += Concat(names.empty() ? "" : ", ", backend->name());
  }
  return Invalid("this machine has no back end '", name, "': it has ", names);
}

}  // namespace kvtrie
