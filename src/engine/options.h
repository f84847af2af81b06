// How an engine is set up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace outrider {

inline constexpr int kMaxRequests = 256;
inline constexpr int kMaxDraftTokens = 15;

enum class DeviceChoice : std::uint8_t { Auto, Cpu, Cuda };
enum class CacheChoice : std::uint8_t { F16, Q8, Q4 };
enum class DrafterChoice : std::uint8_t { Auto, Off, Mtp, Lookup, Draft };

// With up to `requests` decoding, each verifies `drafts`.
struct LadderRung {
  int requests = 0;
  int drafts = 0;
};

// How far to speculate. The planner decides, unless a depth, a ladder or a tree's size is given.
struct SpeculationOptions {
  DrafterChoice drafters = DrafterChoice::Auto;
  std::optional<int> draft_tokens;  // 1 to kMaxDraftTokens
  std::vector<LadderRung> ladder;   // by rising requests; nothing is drafted above the last rung
  std::optional<int> tree_nodes;    // drafts in each request's tree, up to kMaxDraftTokens; 0 only forbids branches
};

// Several devices that serve one model. Each is a rank, and rank 0 leads.
struct RankOptions {
  std::vector<int> devices;  // of this machine; without them, one, or as many as the model or the split needs
  int tensor_parallel = 1;   // the number of ranks if above 1; otherwise they split the model by layers
  bool expert_parallel = false;
  int nodes = 1;
  int node_rank = 0;
  std::string leader = "127.0.0.1:29650";  // where node 0 listens for the others
  std::string secret;                      // which nodes prove to each other
  int timeout_seconds = 20;                // of silence, after which a rank counts as lost
  // Runs this machine's further ranks, as `PROGRAM follow`. Without it they are threads, which exchange by copies.
  std::string program;
};

struct EngineOptions {
  DeviceChoice device = DeviceChoice::Auto;
  std::optional<int> gpu_index;       // CUDA's number for the card; without it, the one with most free memory
  int threads = 0;                    // 0 takes the physical cores, or fewer where memory is the limit
  std::optional<int> context_tokens;  // of one request; without it, the model's own or what fits
  std::optional<int> max_requests;    // running at once; fewer if their states do not fit
  int max_waiting = 256;              // in the queue behind those
  int token_count = 0;  // the tokenizer's, so that a model's spare rows are never drawn; 0 allows them all
  SpeculationOptions speculation;
  // The most that the process may hold on a GPU, the driver's context included; without it, what is free.
  std::optional<std::size_t> gpu_memory_bytes;
  // The most of that for routed experts, which then live in host memory even if the whole model would fit.
  std::optional<std::size_t> expert_cache_bytes;
  // The most host memory for copies of them; without it, what is free. What does not fit is mapped from the file.
  std::optional<std::size_t> expert_host_bytes;
  std::optional<std::size_t> pinned_memory_bytes;  // the most host memory to pin; without it, what the driver allows
  // The most for the block that KV cache pages share with weights. Tests make a small model short of memory with it.
  std::optional<std::size_t> shared_block_bytes;
  bool cpu_experts = true;          // the CPU computes a share of the experts that the GPU lacks
  std::optional<int> cache_tokens;  // of all requests together; without it, what they can use and what fits
  // For the prefix cache's snapshots, and on the host its pages too. Without them, a share of each memory; both 0 turn
  // the prefix cache off.
  std::optional<std::size_t> prefix_device_bytes;
  std::optional<std::size_t> prefix_host_bytes;
  std::string cache_dir;  // keeps the prefix cache on disk too; none if empty
  std::size_t cache_dir_bytes = std::size_t{16} << 30;
  CacheChoice cache_type = CacheChoice::F16;
  std::optional<double> rope_scale;  // YaRN's factor, in place of the model's own
  std::string draft;                 // the path of a DFlash, DSpark or DFlash2 checkpoint; none if empty
  std::string tuning_file;           // as `outrider tune` wrote it; the defaults apply if it is empty or absent
  bool images = true;                // load the vision tower, if the model has one
  std::string mmproj;                // the path of a tower to take in place of the model's own
  int image_max_tokens = 4096;
  RankOptions ranks;

  // With experts in host memory the engine sets a smaller default.
  [[nodiscard]] int requests_at_once() const { return max_requests.value_or(kMaxRequests); }
};

}  // namespace outrider
