// The command lines of the commands in operations.h.
#include <cstdlib>
#include <iostream>

#include "client/api/client.h"
#include "services/cli/commands.h"
#include "services/cli/display.h"
#include "services/cli/operations.h"
#include "services/cli/values.h"

namespace kvtrie {
namespace {

void AddContact(CLI::App& command, ClusterContact& contact, const std::string& help = "Any node, as HOST:PORT") {
  command.add_option("ADDRESS", contact.address, help)->required()->type_name("");
  AddDuration(command, "--timeout", contact.timeout, "How long to wait for each answer")->default_str("5s");
  Credentials& credentials = contact.credentials;
  command.option_defaults()->group("Credentials");
  AddPath(command, "--tls-ca", credentials.tls_ca, "Who signed the nodes' certificates; it turns TLS on")
      ->envname("KVTRIE_TLS_CA");
  AddPath(command, "--tls-cert", credentials.tls_cert, "The caller's certificate")->envname("KVTRIE_TLS_CERT");
  AddPath(command, "--tls-key", credentials.tls_key, "Its key")->envname("KVTRIE_TLS_KEY");
  command.add_option("--tls-server-name", credentials.tls_server_name, "The name in every node's certificate")
      ->envname("KVTRIE_TLS_SERVER_NAME")
      ->type_name("NAME");
  AddPath(command, "--token-file", credentials.token_file, "The caller's token")->envname("KVTRIE_TOKEN_FILE");
  command.option_defaults()->group("Options");
}

template <typename Options>
Command Running(const CLI::App& command, Status (*run)(const Options&), std::shared_ptr<Options> options) {
  return [name = command.get_name(), run, options = std::move(options)] {
    const Status status = run(*options);
    if (!status.ok()) std::cerr << "kvtrie " << name << ": " << Printable(status.message()) << '\n';
    return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
  };
}

}  // namespace

Command DefineStatus(CLI::App& command) {
  const auto options = std::make_shared<StatusOptions>();
  AddContact(command, options->contact);
  command.add_flag("--json", options->json, "Print JSON, with every series of every node");
  return Running(command, ShowStatus, options);
}

Command DefineDrop(CLI::App& command) {
  const auto options = std::make_shared<DropOptions>();
  AddContact(command, options->contact);
  // An empty name matches everything, so an unset shell variable must not pass for one.
  command.add_option("--model", options->model, "An id or a name that `kvtrie status` lists, or a digest of weights")
      ->check(NotEmpty("it is empty"))
      ->type_name("MODEL");
  command.add_option("--tenant", options->tenant, "All that a tenant has, or with --model only that")
      ->check(NotEmpty("it is empty"))
      ->type_name("TENANT");
  command
      .add_option("--salt", options->salt, "One user's KV, by the cache_salt of its requests; the other two narrow it")
      ->check(NotEmpty("it is empty"))
      ->type_name("SALT");
  AddDuration(command, "--wait", options->wait, "How long each node may take to remove and wipe it")
      ->default_str("10m");
  return Running(command, DropNamespace, options);
}

Command DefineDrain(CLI::App& command) {
  const auto options = std::make_shared<DrainOptions>();
  AddContact(command, options->contact, "The node to drain, as HOST:PORT");
  CLI::Option* wait =
      AddDuration(command, "--wait", options->wait, "How long to wait for its blocks to move; 0s returns at once");
  command.add_flag("--undo", options->undo, "Have the node take blocks again")->excludes(wait->default_str("1h"));
  return Running(command, DrainNode, options);
}

Command DefineProfiles(CLI::App& command) {
  const auto options = std::make_shared<ProfilesOptions>();
  AddContact(command, options->contact);
  CLI::Option* publish =
      AddPath(command, "--publish", options->publish, "Make this file the current profile of its checkpoint")
          ->check(NotEmpty("it is empty"));
  command
      .add_option("--roll-back", options->roll_back,
                  "Go back from a current profile to the one before; name its model, its id or its checkpoint")
      ->check(NotEmpty("it is empty"))
      ->type_name("NAME")
      ->excludes(publish);
  command.add_flag("--json", options->json, "Print JSON");
  return Running(command, ManageProfiles, options);
}

Command DefineBench(CLI::App& command) {
  const auto options = std::make_shared<BenchOptions>();
  AddContact(command, options->contact);
  const auto add_count = [&command](const char* flag, uint32_t& count, uint32_t most, const char* help) {
    command.add_option(flag, count, help)
        ->check(CLI::Range(int64_t{1}, int64_t{most}).description(""))
        ->type_name("N")
        ->capture_default_str();
  };
  add_count("--prompts", options->prompts, 1'000'000, "How many prompts to store");
  add_count("--tokens", options->tokens, kMaxPromptTokens, "The length of each");
  add_count("--layers", options->layers, kMaxLayers, "The layers of the made-up model");
  add_count("--heads", options->heads, kMaxHeads, "Its KV heads in a layer");
  add_count("--head-dim", options->head_dim, kMaxLayerValues / 2, "The bfloat16 values in a key, and in a value");
  add_count("--concurrency", options->concurrency, 32, "How many calls are under way at once");
  AddDuration(command, "--duration", options->duration, "How long the lookups go on, and then the gets")
      ->default_str("5s");
  command.add_option("--codec", options->codec, "How frames are coded")
      ->check(CLI::IsMember({"exact", "raw"}))
      ->capture_default_str();
  command.add_option("--transport", options->transport, "auto, tcp, ucx or grpc")->capture_default_str();
  CLI::Option* salt = command.add_option("--salt", options->salt, "Runs that give the same have the same prompts")
                          ->check(NotEmpty("it is empty"));
  command.add_flag("--read-only", options->read_only, "Check what an earlier run stored")->needs(salt);
  command.add_option("--metrics-listen", options->metrics_listen, "Where to serve the client's Prometheus metrics")
      ->type_name("HOST:PORT");
  command.add_flag("--json", options->json, "Print JSON");
  return Running(command, RunBench, options);
}

}  // namespace kvtrie
