// `kvtrie profiles`.
#include <iostream>
#include <nlohmann/json.hpp>

#include "client/publishing/publisher.h"
#include "services/cli/display.h"
#include "services/cli/operations.h"

namespace kvtrie {
namespace {

using PublicationList = std::vector<v1::Publication>;

constexpr size_t kShownDigits = 12;

std::string IdOf(const v1::Publication& publication) { return Hex(AsBytes(publication.profile())); }

std::string StateOf(const v1::Publication& publication, const PublicationList& all) {
  if (publication.rolled_back()) return "rolled back";
  return &publication == CurrentOf(all, publication.checkpoint()) ? "current" : "earlier";
}

void PrintJson(const PublicationList& all) {
  nlohmann::json list = nlohmann::json::array();
  for (const v1::Publication& one : all) {
    list.push_back({{"profile", IdOf(one)},
                    {"state", StateOf(one, all)},
                    {"model", one.model()},
                    {"checkpoint", one.checkpoint()},
                    {"bytes", one.bytes()},
                    {"published_unix_seconds", one.unix_microseconds() / 1'000'000}});
  }
  std::cout << list.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) << '\n';
}

void PrintText(const PublicationList& all) {
  if (all.empty()) {
    std::cout << "No profile is published, so writers without one of their own store exactly.\n";
    return;
  }
  TextTable table = {{"PROFILE", "STATE", "MODEL", "CHECKPOINT", "SIZE", "AGE"}};
  const double now = std::chrono::duration<double>(WallNow().time_since_epoch()).count();
  for (const v1::Publication& one : all) {
    table.push_back({IdOf(one).substr(0, kShownDigits), StateOf(one, all), one.model(),
                     one.checkpoint().substr(0, kShownDigits), SizeText(static_cast<double>(one.bytes())),
                     DurationText(std::max(now - static_cast<double>(one.unix_microseconds()) / 1e6, 0.0))});
  }
  PrintTable(table, std::cout);
}

Status RollBack(Publisher& publisher, const std::string& name) {
  const Result<PublicationList> all = publisher.List();
  KVTRIE_RETURN_IF_ERROR(all.status());
  PublicationList named;
  std::ranges::copy_if(*all, std::back_inserter(named), [&](const v1::Publication& one) {
    return &one == CurrentOf(*all, one.checkpoint()) &&
           (one.model() == name || IdOf(one).starts_with(name) || one.checkpoint().starts_with(name));
  });
  if (named.empty()) return Invalid("no current profile has the model, the id or the checkpoint '", name, "'");
  if (named.size() > 1) return Invalid("'", name, "' names ", named.size(), " current profiles: give the checkpoint");
  return publisher.RollBack(named.front());
}

}  // namespace

Status ManageProfiles(const ProfilesOptions& options) {
  const Result<ProfileFile> file = options.publish.empty() ? ProfileFile() : ReadProfile(options.publish);
  KVTRIE_RETURN_IF_ERROR(file.status());
  const ClusterContact& contact = options.contact;
  Result<Publisher> publisher = Publisher::Open(contact.address, contact.credentials, contact.timeout);
  KVTRIE_RETURN_IF_ERROR(publisher.status());
  if (file->profile) KVTRIE_RETURN_IF_ERROR(publisher->Publish(*file).status());
  if (!options.roll_back.empty()) KVTRIE_RETURN_IF_ERROR(RollBack(*publisher, options.roll_back));
  const Result<PublicationList> all = publisher->List();
  KVTRIE_RETURN_IF_ERROR(all.status());
  options.json ? PrintJson(*all) : PrintText(*all);
  return {};
}

}  // namespace kvtrie
