// What the parts of the kvtrie._native module share. They check and forward, and hold no logic of their own.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <utility>
#include <vector>

#include "common/base/kv_view.h"

namespace kvtrie::python {

namespace nb = nanobind;

// For each layer its keys and its values, as [head, token, dim] with any strides.
using Tensor = nb::ndarray<>;
using LayerTensors = std::vector<std::pair<Tensor, Tensor>>;

// A failure becomes a ValueError.
inline void Check(const Status& status) {
  if (!status.ok()) throw std::invalid_argument(status.message());
}

template <typename T>
T Checked(Result<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Checks every tensor's shape and dtype against the geometry, and that each holds `tokens` tokens. Only with a
// CUDA stream may they lie on a GPU.
KvView ViewOf(const LayerTensors& layers, const Geometry& geometry, size_t tokens,
              std::optional<uintptr_t> stream = std::nullopt);

// The same for tensors [page, head, token, dim]. Its tokens, tables and sizes of pages are left unset.
KvView PagedViewOf(const LayerTensors& layers, const Geometry& geometry);

void BindModel(nb::module_& module);
void BindClient(nb::module_& module);
void BindPagedClient(nb::module_& module);
void BindPrompts(nb::module_& module);
void BindPublisher(nb::module_& module);
void BindEvents(nb::module_& module);
void BindFormat(nb::module_& module);
void BindCalibration(nb::module_& module);
void BindReplay(nb::module_& module);
void BindSnapshot(nb::module_& module);

}  // namespace kvtrie::python
