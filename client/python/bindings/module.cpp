#include "client/python/bindings/bindings.h"

NB_MODULE(_native, module) {  // NOLINT: the macro's own code.
  module.doc() = "The C++ client and codecs. Use them through the adapter for an engine.";
  // A store that lives until the interpreter ends is no leak.
  nanobind::set_leak_warnings(false);
  kvtrie::python::BindModel(module);
  kvtrie::python::BindClient(module);
  kvtrie::python::BindPagedClient(module);
  kvtrie::python::BindPrompts(module);
  kvtrie::python::BindPublisher(module);
  kvtrie::python::BindEvents(module);
  kvtrie::python::BindFormat(module);
  kvtrie::python::BindCalibration(module);
  kvtrie::python::BindReplay(module);
  kvtrie::python::BindSnapshot(module);
}
