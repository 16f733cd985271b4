// `kvtrie drop`.
#include <iostream>

#include "services/cli/display.h"
#include "services/cli/operations.h"
#include "services/shard/tombstones.h"

namespace kvtrie {
namespace {

// From the reports, since a node that hears of the drop from a peer first has nothing left to count.
std::string WhatGoes(const Inspection& inspection, const v1::Tombstone& tombstone) {
  uint64_t segments = 0;
  uint64_t bytes = 0;
  for (const InspectedNode& node : inspection.nodes) {
    if (!node.report.ok()) continue;
    for (const v1::ReportResponse::ModelUse& use : node.report->models()) {
      if (!Tombstones::Covers(tombstone, use.tenant(), ModelLabel::Of(use.model()).get())) continue;
      segments += use.segments();
      bytes += use.bytes();
    }
  }
  if (segments == 0)
    return "No segment had that name on the nodes that answered: `kvtrie status` lists models and tenants.";
  return Concat("Dropped ", Counted(segments, "segment"), " (", SizeText(static_cast<double>(bytes)), ").");
}

}  // namespace

Status DropNamespace(const DropOptions& options) {
  if (options.model.empty() && options.tenant.empty()) return Invalid("name what to drop with --model or --tenant");
  v1::DropRequest request;
  request.mutable_tombstone()->set_model(options.model);
  request.mutable_tombstone()->set_tenant(options.tenant);
  Inspector inspector(options.contact);
  const Result<Inspection> inspection = inspector.AskAll();
  KVTRIE_RETURN_IF_ERROR(inspection.status());
  const Result<v1::DropResponse> first = inspector.Ask<v1::DropResponse>(options.contact.address, request).get();
  KVTRIE_RETURN_IF_ERROR(first.status());

  // Probes would spread it too, but the caller may rely on it as soon as this returns.
  *request.mutable_tombstone() = first->tombstone();
  std::map<std::string, std::future<Result<v1::DropResponse>>> answers;
  for (const InspectedNode& node : inspection->nodes) {
    if (node.report.ok()) answers[node.address] = inspector.Ask<v1::DropResponse>(node.address, request);
  }
  std::cout << WhatGoes(*inspection, request.tombstone()) << '\n';
  for (const InspectedNode& node : inspection->nodes) {
    const Status status = node.report.ok() ? answers.at(node.address).get().status() : node.report.status();
    if (status.ok()) continue;
    std::cout << Printable(Concat(node.address,
                                  " has not confirmed it, and drops its share when it next meets a member (",
                                  status.message(), ")."))
              << '\n';
  }
  return {};
}

}  // namespace kvtrie
