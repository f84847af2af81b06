// The prefix cache's tier on disk. Whatever happens to the folder, a reply has the bits of a cold run.
#include <gmock/gmock.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "engine/harness.h"
#include "engine/memory/block_files.h"
#include "engine/memory/disk_tier.h"
#include "formats/mapped_file.h"
#include "model/test_models.h"
#include "ops/cpu/open.h"

namespace outrider::harness {
namespace {

namespace fs = std::filesystem;

// A small hybrid, and a folder for its cache.
class Stored {
 public:
  explicit Stored(DeviceChoice device, const std::string& name = "moe")
      : model(as_gguf(test_model(name)).write(folder_.path())),
        options{.device = device, .threads = 1, .context_tokens = 1024, .cache_dir = folder_.path() / "cache"} {}

  static std::vector<TokenId> tokens(int count, int seed) {
    std::vector<TokenId> all = random_tokens(count, seed);
    for (TokenId& token : all) token %= 200;
    return all;
  }
  static Request request(int seed) { return sampled(tokens(270, seed), 6, 1); }

  // Runs it on an engine that then stops.
  [[nodiscard]] Reply run(const Request& asked) const {
    Engine engine(model, options);
    return generate(engine, asked);
  }
  [[nodiscard]] Reply cold(const Request& asked) const {
    EngineOptions plain = options;
    plain.cache_dir.clear();
    Engine engine(model, plain);
    return generate(engine, asked);
  }
  [[nodiscard]] fs::path prefixes() const { return fs::path(options.cache_dir) / "prefixes"; }
  // The most recently used first: an entry's pages in order, and then its snapshot.
  [[nodiscard]] std::vector<fs::path> files() const {
    std::vector<fs::path> all(fs::directory_iterator(prefixes()), {});
    std::ranges::sort(all, std::greater(), [](const fs::path& file) { return fs::last_write_time(file); });
    return all;
  }
  [[nodiscard]] std::size_t bytes() const {
    std::size_t total = 0;
    for (const fs::path& file : files()) total += fs::file_size(file);
    return total;
  }

 private:
  TemporaryFolder folder_;

 public:
  fs::path model;
  EngineOptions options;
};

void flip_a_bit(const fs::path& file, std::streamoff at) {
  std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = stream.seekg(at).get();
  stream.seekp(at).put(static_cast<char>(byte ^ 1));
}

using CacheDir = OnDevice;
OUTRIDER_ON_EACH_DEVICE(CacheDir);

TEST_P(CacheDir, AConversationSurvivesRestartsAndEachTurnAddsOnlyItsOwnPages) {
  const Stored stored(GetParam());
  std::vector<TokenId> history = Stored::tokens(270, 1);
  std::vector<std::size_t> counts;
  for (int turn = 0; turn < 4; ++turn) {
    const Request request = sampled(history, 6, turn);
    const Reply reply = stored.run(request);
    EXPECT_EQ(reply.summary.cached_tokens, turn == 0 ? 0 : 192 + 64 * turn);
    if (turn % 2 == 1) {
      EXPECT_EQ(reply.bits(), stored.cold(request).bits());
    }
    counts.push_back(stored.files().size());
    // A file that is written again would lose this second name.
    const fs::path page = stored.files().front();
    if (turn == 0) fs::create_hard_link(page, fs::path(stored.options.cache_dir) / "first page");
    EXPECT_EQ(fs::hard_link_count(page), 2);
    history = history + Stored::tokens(64, 10 + turn);
  }
  const std::size_t snapshot = counts[0] - 4;
  EXPECT_THAT(counts, testing::ElementsAre(4 + snapshot, 5 + 2 * snapshot, 6 + 2 * snapshot, 7 + 2 * snapshot));
  EXPECT_EQ(fs::status(stored.prefixes()).permissions(), fs::perms::owner_all);
  for (const fs::path& file : stored.files()) {
    EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  }
}

TEST_P(CacheDir, AModelWithoutStateResumesFromAnyWholePage) {
  const Stored stored(GetParam(), "llama");
  EXPECT_EQ(stored.run(Stored::request(1)).summary.cached_tokens, 0);
  const Request request = sampled(Stored::tokens(200, 1) + Stored::tokens(50, 2), 6, 1);
  const Reply reply = stored.run(request);
  EXPECT_EQ(reply.summary.cached_tokens, 192);
  EXPECT_EQ(reply.bits(), stored.cold(request).bits());
}

TEST_P(CacheDir, ADamagedEntryIsAMissAndIsWrittenAgain) {
  const Stored stored(GetParam());
  const Request request = Stored::request(1);
  const Reply cold = stored.run(request);
  using Files = std::vector<fs::path>;
  const std::vector<void (*)(const Files&)> damages{
      [](const Files& files) { flip_a_bit(files[1], 5000); },
      [](const Files& files) {
        flip_a_bit(files.back(), static_cast<std::streamoff>(fs::file_size(files.back()) - 1));
      },
      [](const Files& files) { flip_a_bit(files[0], 12); },  // the version
      [](const Files& files) { fs::resize_file(files[2], fs::file_size(files[2]) - 1); },
      [](const Files& files) { fs::resize_file(files.back(), 0); },
      [](const Files& files) { fs::copy_file(files[0], files[1], fs::copy_options::overwrite_existing); },
      [](const Files& files) { fs::remove(files[3]); }};
  for (std::size_t i = 0; i < damages.size(); ++i) {
    damages[i](stored.files());
    const Reply reply = stored.run(request);
    EXPECT_EQ(reply.summary.cached_tokens, 0) << i;
    EXPECT_EQ(reply.bits(), cold.bits()) << i;
  }
  const Reply hit = stored.run(request);
  EXPECT_EQ(hit.summary.cached_tokens, 256);
  EXPECT_EQ(hit.bits(), cold.bits());
}

TEST(CacheFolder, IsKeyedByAllThatDecidesBits) {
  Stored stored(DeviceChoice::Cpu);
  const Request request = sampled(Stored::tokens(70, 1), 1, 1);
  const auto cached = [&](const std::function<void(EngineOptions&)>& change) {
    EngineOptions changed = stored.options;
    change(changed);
    Engine engine(stored.model, changed);
    return generate(engine, request).summary.cached_tokens;
  };
  EXPECT_EQ(cached([](EngineOptions&) {}), 0);
  EXPECT_EQ(cached([](EngineOptions& to) { to.cache_type = CacheChoice::Q8; }), 0);
  EXPECT_EQ(cached([](EngineOptions& to) { to.cache_type = CacheChoice::Q4; }), 0);
  EXPECT_EQ(cached([](EngineOptions& to) { to.rope_scale = 2; }), 0);
  EXPECT_EQ(cached([](EngineOptions& to) { to.speculation.drafters = DrafterChoice::Off; }), 0) << "no MTP layer";
  EXPECT_EQ(cached([](EngineOptions& to) { to.context_tokens = 512, to.threads = 2; }), 64);
  Request scoped = request;
  scoped.cache_scope = "another";
  EXPECT_EQ(stored.run(scoped).summary.cached_tokens, 0);

  // The file keeps its name, size and date.
  const auto rewritten = [&](const std::function<void(GgufModel&)>& change) {
    const auto date = fs::last_write_time(stored.model);
    GgufModel model = as_gguf(test_model("moe"));
    change(model);
    fs::last_write_time(model.write(stored.model.parent_path()), date);
    return stored.run(request).summary.cached_tokens;
  };
  EXPECT_EQ(rewritten([](GgufModel& model) { model.tensors.at("token_embd.weight").bytes[1000] ^= 1; }), 0);
  EXPECT_EQ(rewritten([](GgufModel& model) { model.values.at("qwen35moe.rope.freq_base") = 5000.F; }), 0);
  EXPECT_EQ(rewritten([](GgufModel&) {}), 64);
}

// A prefix cache without a model or snapshots: four pages on the device, and six on the host.
class Tiers : public testing::Test {
 protected:
  static constexpr int kPages = 4;
  static constexpr std::size_t kPageBytes = 4096;

  void free_all() {
    while (!cache_.free_pages(kPages)) copier_.wait();
  }
  void store(const Prefix& prefix) {
    free_all();
    std::array<std::int32_t, kPages> pages{};
    for (std::int32_t& page : pages) page = pool_.take();
    cache_.insert(prefix, pages, cache_.take_room(), false);
    pool_.release(pages, PagePool::Holder::Request);
  }

  std::unique_ptr<ops::Device> device_ = ops::open_cpu({.threads = 1});
  ops::HandleTable handles_;
  PagePool pool_{*device_, kPages, kPageBytes};
  Copier copier_{*device_, kPageBytes, 1};
  PrefixCache cache_{*device_, handles_, pool_, copier_, {.on_host = 8, .host_bytes = 6 * kPageBytes}};
};

TEST_F(Tiers, TheHostKeepsSharedPagesOnceAndThenLosesTheOldest) {
  const auto text = [](int seed) { return random_tokens(192, 0) + random_tokens(64, seed); };
  const auto lengths = [&] {
    free_all();
    std::vector<int> all;
    for (int seed = 1; seed <= 4; ++seed) all.push_back(cache_.find({text(seed)}).length);
    return all;
  };
  for (int seed = 1; seed <= 3; ++seed) store({text(seed)});
  EXPECT_THAT(lengths(), testing::ElementsAre(256, 256, 256, 192));
  store({text(4)});
  EXPECT_THAT(lengths(), testing::ElementsAre(192, 256, 256, 256));
}

TEST_F(Tiers, TheDiskTellsImagesApart) {
  const std::vector<TokenId> tokens(256, 7);
  const std::vector<ImageKey> images{{10, 20, {1}}, {130, 100, {2}}};
  const std::vector<ImageKey> others{{10, 20, {1}}, {130, 100, {3}}};
  const TemporaryFolder folder;
  DiskTier disk(*device_, pool_, cache_, {folder.path(), 1 << 20});
  store({tokens, "", images});
  disk.flush();
  EXPECT_EQ(disk.find({tokens, "", images}, 0).length, 256);
  EXPECT_EQ(disk.find(Prefix{tokens, "", images}.first(200), 0).length, 192);
  EXPECT_EQ(disk.find({tokens, "", others}, 0).length, 128);
  EXPECT_EQ(disk.find({tokens}, 0).length, 0);
}

TEST(CacheFolder, StaysWithinItsBoundAndLosesTheOldestFirst) {
  Stored stored(DeviceChoice::Cpu);
  const auto cached = [&](int seed) { return stored.run(greedy(Stored::tokens(70, seed), 1)).summary.cached_tokens; };
  EXPECT_EQ(cached(1), 0);
  stored.options.cache_dir_bytes = stored.bytes() * 5 / 2;
  const fs::path other = stored.prefixes() / "not a cache file";
  std::ofstream(other) << "kept";
  EXPECT_EQ(cached(2), 0);
  EXPECT_EQ(cached(1), 64);
  EXPECT_EQ(cached(3), 0);
  EXPECT_LE(stored.bytes(), stored.options.cache_dir_bytes);
  EXPECT_EQ(stored.run(greedy(Stored::tokens(1000, 4), 1)).summary.reason, FinishReason::Length);
  EXPECT_LE(stored.bytes(), stored.options.cache_dir_bytes);
  EXPECT_EQ(cached(2), 0);
  EXPECT_TRUE(fs::exists(other));
}

TEST(CacheFolder, AKillDuringAWriteLosesOnlyThatEntry) {
  const Stored stored(DeviceChoice::Cpu);
  const Reply first = stored.run(Stored::request(1));
  const auto count = [&] { return std::distance(fs::directory_iterator(stored.prefixes()), {}); };
  const auto write_and_die = [&] {
    const auto before = count();
    Engine engine(stored.model, stored.options);
    const Pending pending(engine, Stored::request(2));
    while (count() == before) std::this_thread::yield();
    std::raise(SIGKILL);
  };
  EXPECT_EXIT(write_and_die(), testing::KilledBySignal(SIGKILL), "");
  const Reply kept = stored.run(Stored::request(1));
  EXPECT_EQ(kept.summary.cached_tokens, 256);
  EXPECT_EQ(kept.bits(), first.bits());
  const Reply cold = stored.cold(Stored::request(2));
  EXPECT_EQ(stored.run(Stored::request(2)).bits(), cold.bits());
  const Reply hit = stored.run(Stored::request(2));
  EXPECT_EQ(hit.summary.cached_tokens, 256);
  EXPECT_EQ(hit.bits(), cold.bits());
}

TEST(CacheFolder, AFullDiskLosesOnlyThatEntry) {
  const Stored stored(DeviceChoice::Cpu);
  const Reply first = stored.run(Stored::request(1));
  const std::vector<fs::path> before = stored.files();
  const auto write_and_fail = [&] {
    spdlog::set_level(spdlog::level::off);
    const rlimit limit{10'000, 10'000};
    setrlimit(RLIMIT_FSIZE, &limit);
    std::_Exit(stored.run(Stored::request(2)).summary.reason == FinishReason::Length ? 0 : 1);
  };
  EXPECT_EXIT(write_and_fail(), testing::ExitedWithCode(0), "");
  EXPECT_THAT(stored.files(), testing::UnorderedElementsAreArray(before));
  const Reply kept = stored.run(Stored::request(1));
  EXPECT_EQ(kept.summary.cached_tokens, 256);
  EXPECT_EQ(kept.bits(), first.bits());
}

TEST(CacheFolder, ARequestThatWaitsForTheDiskHoldsUpNoOther) {
  const Stored stored(DeviceChoice::Cpu);
  const Reply cold = stored.run(Stored::request(1));
  // A read from a pipe lasts until the test fills it.
  const fs::path page = stored.files().front();
  const std::string content(MappedFile(page).text());
  fs::remove(page);
  ASSERT_EQ(mkfifo(page.c_str(), S_IRUSR | S_IWUSR), 0);
  Engine engine(stored.model, stored.options);
  Pending waiting(engine, Stored::request(1));
  EXPECT_EQ(generate(engine, greedy({1, 2, 3}, 8)).tokens.size(), 8);
  std::ofstream(page) << content;
  EXPECT_EQ(waiting.wait().summary.cached_tokens, 256);
  EXPECT_EQ(waiting.wait().bits(), cold.bits());
}

TEST(CacheFolder, KeepsNothingOfAPromptWhoseLogitsWereNotFinite) {
  constexpr TokenId kBroken = 7;
  const Stored stored(DeviceChoice::Cpu);
  GgufModel model = as_gguf(test_model("moe"));
  std::string& table = model.tensors.at("token_embd.weight").bytes;
  table.replace(kBroken * (table.size() / test_model("moe").vocabulary), 4, "\xff\xff\xff\xff");
  ASSERT_EQ(model.write(stored.model.parent_path()), stored.model);
  Request request = greedy(std::vector<TokenId>(100, 5), 1);
  EXPECT_EQ(stored.run(request).summary.reason, FinishReason::Length);
  EXPECT_THAT(stored.files(), testing::Not(testing::IsEmpty()));
  request.prompt[90] = kBroken;
  EXPECT_EQ(stored.run(request).summary.reason, FinishReason::Failed);
  EXPECT_THAT(stored.files(), testing::IsEmpty());
}

TEST(CacheFolder, IsSharedByTwoEnginesAndMayBeRemovedUnderThem) {
  const Stored stored(DeviceChoice::Cpu);
  const Request request = Stored::request(1);
  const Reply cold = stored.run(request);
  {
    Engine one(stored.model, stored.options);
    Engine other(stored.model, stored.options);
    fs::remove_all(stored.options.cache_dir);
    Pending both(one, request);
    EXPECT_EQ(generate(other, request).bits(), cold.bits());
    EXPECT_EQ(both.wait().bits(), cold.bits());
  }
  const Reply hit = stored.run(request);
  EXPECT_EQ(hit.summary.cached_tokens, 256);
  EXPECT_EQ(hit.bits(), cold.bits());
}

TEST(CacheFolder, MustBeAFolderOfTheUsersOwn) {
  TemporaryFolder folder;
  const auto refusal = [](const std::string& text) {
    return testing::ThrowsMessage<FileError>(testing::HasSubstr(text));
  };
  EXPECT_THAT([&] { Engine("no model", {.cache_dir = folder.write("file", "text")}); }, refusal("cannot be made"));
  fs::create_directory(folder.path() / "elsewhere");
  fs::create_directory_symlink(folder.path() / "elsewhere", folder.path() / "prefixes");
  EXPECT_THAT([&] { BlockFiles::make_folder(folder.path()); }, refusal("of this user's own"));
}

}  // namespace
}  // namespace outrider::harness
