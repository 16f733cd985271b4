// `kvtrie drop`.
#include <iostream>

#include "services/cli/display.h"
#include "services/cli/operations.h"
#include "services/shard/tombstones.h"

namespace kvtrie {
namespace {

// The reports have the bytes too, but do not tell salts apart.
std::string WhatGoes(const Inspection& inspection, const v1::Tombstone& tombstone) {
  uint64_t segments = 0;
  uint64_t bytes = 0;
  for (const InspectedNode& node : inspection.nodes) {
    if (!node.report.ok()) continue;
    for (const v1::ReportResponse::ModelUse& use : node.report->models()) {
      if (!Tombstones::Covers(tombstone, {&use.tenant(), ModelLabel::Of(use.model()).get()})) continue;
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
  if (options.model.empty() && options.tenant.empty() && options.salt.empty())
    return Invalid("name what to drop with --model, --tenant or --salt");
  v1::DropRequest request;
  request.mutable_tombstone()->set_model(options.model);
  request.mutable_tombstone()->set_tenant(options.tenant);
  if (!options.salt.empty()) request.mutable_tombstone()->set_salt_tag(TagOfSalt(options.salt));
  Inspector inspector(options.contact);
  const Result<Inspection> inspection = inspector.AskAll();
  KVTRIE_RETURN_IF_ERROR(inspection.status());
  const Result<v1::DropResponse> first =
      inspector.Ask<v1::DropResponse>(options.contact.address, request, options.wait).get();
  KVTRIE_RETURN_IF_ERROR(first.status());

  // Probes would spread it too, but the caller may rely on it as soon as this returns.
  *request.mutable_tombstone() = first->tombstone();
  std::map<std::string, std::future<Result<v1::DropResponse>>> answers;
  for (const InspectedNode& node : inspection->nodes) {
    if (node.report.ok()) answers[node.address] = inspector.Ask<v1::DropResponse>(node.address, request, options.wait);
  }
  uint64_t entries = 0;
  std::string unconfirmed;
  for (const InspectedNode& node : inspection->nodes) {
    const Result<v1::DropResponse> answer = node.report.ok() ? answers.at(node.address).get() : node.report.status();
    if (answer.ok()) {
      entries += answer->entries();
    } else {
      unconfirmed +=
          Printable(Concat(node.address, " has not confirmed it, and drops its share when it next meets a member (",
                           answer.status().message(), ").")) +
          '\n';
    }
  }
  const bool by_salt = !options.salt.empty();
  const std::string of_salt = entries == 0 ? "No segment had that salt on the nodes that answered."
                                           : Concat("Dropped ", Counted(entries, "segment"), '.');
  std::cout << (by_salt ? of_salt : WhatGoes(*inspection, request.tombstone())) << '\n' << unconfirmed;
  if (!by_salt || unconfirmed.empty()) return {};
  return Error(Code::kUnavailable, "the erasure is not complete: repeat the command once those nodes answer");
}

}  // namespace kvtrie
