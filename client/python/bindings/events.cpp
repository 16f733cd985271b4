#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>

#include "client/events/event_follower.h"
#include "client/python/bindings/bindings.h"

namespace kvtrie::python {
namespace {

nb::bytes Packed(const BlockIndex::Hashes& hashes) {
  return nb::bytes(hashes.data(), hashes.size() * sizeof(uint64_t));
}

}  // namespace

void BindEvents(nb::module_& module) {
  using nb::literals::operator""_a;
  nb::class_<EventFollower>(module, "EventFollower", "Its hashes are packed as 64-bit words in the machine's order.")
      .def_static(
          "open",
          [](const std::string& address, const Credentials& credentials, std::string model, double node_timeout) {
            const auto timeout = std::chrono::round<Clock::duration>(std::chrono::duration<double>(node_timeout));
            return Checked(EventFollower::Open(address, credentials, {std::move(model), timeout}));
          },
          "address"_a, "credentials"_a, "model"_a, "node_timeout"_a, nb::call_guard<nb::gil_scoped_release>())
      .def(
          "poll",
          [](EventFollower& self) {
            EventFollower::Update update = self.Poll();
            return std::tuple(Packed(update.changes.stored), Packed(update.changes.removed), std::move(update.notices));
          },
          "Returns what has been stored and what has been removed since the last call, and lines for the log.")
      .def("snapshot", [](const EventFollower& self) { return Packed(self.index().Snapshot()); })
      .def_prop_ro("blocks", [](const EventFollower& self) { return self.index().size(); });
}

}  // namespace kvtrie::python
