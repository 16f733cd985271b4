#include "client/publishing/publisher.h"

#include "client/python/bindings/bindings.h"

namespace kvtrie::python {

void BindPublisher(nb::module_& module) {
  using nb::literals::operator""_a;
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Publisher>(module, "Publisher")
      .def(
          "__init__",
          [](Publisher* self, const std::string& address, const Credentials& credentials) {
            new (self) Publisher(Checked(Publisher::Open(address, credentials, std::chrono::seconds(10))));
          },
          "address"_a, "credentials"_a, unlocked)
      .def(
          "check_right", [](Publisher& self) { Check(self.CheckRight()); }, unlocked)
      .def(
          "publish",
          [](Publisher& self, const std::filesystem::path& path) {
            return Hex(AsBytes(Checked(self.Publish(Checked(ReadProfile(path)))).profile()));
          },
          "path"_a, unlocked, "Returns the profile's id.");
}

}  // namespace kvtrie::python
