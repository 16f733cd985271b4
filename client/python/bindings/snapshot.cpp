// The comparisons by which Python tells that a model has not changed. They run before each call and each forward pass.
#include <algorithm>
#include <cstring>

#include "client/python/bindings/bindings.h"

namespace kvtrie::python {
namespace {

// Whether a dict or a list holds these very objects, in this order. `skipped` stands for any.
bool HoldsSameObjects(nb::handle container, const nb::tuple& objects, nb::handle skipped) {
  size_t count = 0;
  const auto is_next = [&](nb::handle object) {
    const nb::handle wanted = objects[count++];
    return wanted.is(object) || wanted.is(skipped);
  };
  if (nb::isinstance<nb::list>(container)) {
    const auto list = nb::borrow<nb::list>(container);
    // NOLINTNEXTLINE(modernize-use-ranges): nanobind's list is no range.
    return list.size() == objects.size() && std::all_of(list.begin(), list.end(), is_next);
  }
  if (std::cmp_not_equal(PyDict_Size(container.ptr()), objects.size())) return false;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(container.ptr(), &position, nullptr, &value) != 0;) {
    if (!is_next(value)) return false;
  }
  return true;
}

// What some views of the host's memory held when it was made.
class MemorySample {
 public:
  using View = nb::ndarray<nb::ro, nb::ndim<1>, nb::device::cpu>;

  explicit MemorySample(std::vector<View> views) : views_(std::move(views)) {
    for (const View& view : views_) {
      const auto* data = static_cast<const uint8_t*>(view.data());
      const auto step = static_cast<size_t>(view.stride(0)) * view.itemsize();
      runs_.push_back(view.stride(0) == 1 ? Runs{data, view.nbytes(), 1, 0}
                                          : Runs{data, view.itemsize(), view.size(), step});
      for (size_t index = 0; index < runs_.back().count; ++index)
        saved_.insert(saved_.end(), data + index * step, data + index * step + runs_.back().bytes);
    }
  }

  [[nodiscard]] bool Holds() const {
    constexpr size_t kAhead = 24;  // Nearly every run misses the CPU's caches.
    const uint8_t* saved = saved_.data();
    for (const Runs& runs : runs_) {
      for (size_t index = 0; index < runs.count; ++index, saved += runs.bytes) {
        __builtin_prefetch(runs.data + std::min(index + kAhead, runs.count - 1) * runs.step);
        if (std::memcmp(runs.data + index * runs.step, saved, runs.bytes) != 0) return false;
      }
    }
    return true;
  }

 private:
  struct Runs {
    const uint8_t* data;
    size_t bytes;
    size_t count;
    size_t step;
  };

  std::vector<View> views_;  // They keep the memory alive.
  std::vector<Runs> runs_;
  std::vector<uint8_t> saved_;
};

}  // namespace

void BindSnapshot(nb::module_& module) {
  using namespace nb::literals;
  module.def(
      "hold_same_objects",
      [](const nb::list& containers, const nb::list& objects, nb::handle skipped) {
        for (size_t index = 0; index < containers.size(); ++index) {
          if (!HoldsSameObjects(containers[index], nb::borrow<nb::tuple>(objects[index]), skipped)) return false;
        }
        return true;
      },
      "containers"_a, "objects"_a, "skipped"_a);
  nb::class_<MemorySample>(module, "MemorySample")
      .def(nb::init<std::vector<MemorySample::View>>(), "views"_a)
      .def("holds", &MemorySample::Holds, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace kvtrie::python
