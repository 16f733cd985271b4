// The commands that look at a running cluster, change it or load it. Each prints to standard output.
#pragma once

#include <chrono>
#include <filesystem>
#include <string>

#include "services/cli/inspector.h"

namespace kvtrie {

struct StatusOptions {
  ClusterContact contact;
  bool json = false;
};

Status ShowStatus(const StatusOptions& options);

struct DropOptions {
  ClusterContact contact;
  std::string model;
  std::string tenant;
  std::string salt;
  std::chrono::milliseconds wait = std::chrono::minutes(10);
};

Status DropNamespace(const DropOptions& options);

struct DrainOptions {
  ClusterContact contact;
  bool undo = false;
  std::chrono::milliseconds wait = std::chrono::hours(1);
};

Status DrainNode(const DrainOptions& options);

struct ProfilesOptions {
  ClusterContact contact;
  std::filesystem::path publish;
  std::string roll_back;
  bool json = false;
};

// Lists them, after any change.
Status ManageProfiles(const ProfilesOptions& options);

struct BenchOptions {
  ClusterContact contact;
  uint32_t prompts = 32;
  uint32_t tokens = 1024;
  uint32_t layers = 8;
  uint32_t heads = 4;
  uint32_t head_dim = 64;
  uint32_t concurrency = 4;
  std::chrono::milliseconds duration = std::chrono::seconds(5);
  std::string codec = "exact";
  std::string transport = "auto";
  std::string salt;  // Empty for prompts that no other run has.
  std::string metrics_listen;
  bool read_only = false;
  bool json = false;
};

// It fails if any read is wrong, or if none hits.
Status RunBench(const BenchOptions& options);

}  // namespace kvtrie
