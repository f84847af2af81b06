// Requests with images: against what tests/data/images/make_fixtures.py stored, and against themselves.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "cards.h"
#include "engine/harness.h"
#include "engine/startup/loaded_model.h"
#include "formats/companions.h"
#include "formats/half.h"
#include "formats/safetensors.h"
#include "model/test_towers.h"
#include "ops/cpu/open.h"
#include "vision/image.h"
#include "vision/tower.h"

namespace outrider::harness {
namespace {

namespace fs = std::filesystem;
using testing::Contains;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Floats = std::vector<float>;

constexpr TokenId kPlaceholder = 199;
constexpr std::array kPictures{"wide", "tall", "large"};

std::shared_ptr<const vision::Image> picture(const vision::ImageReader& reader, const std::string& name) {
  return reader.read(std::string(MappedFile("tests/data/images/" + name + ".png").text()), name);
}

void add_picture(Request& request, const Engine& engine, const std::string& name) {
  request.images.push_back({static_cast<int>(request.prompt.size()), picture(*engine.image_reader(), name)});
  request.prompt.insert(request.prompt.end(), request.images.back().image->tokens(), kPlaceholder);
}

Floats stored(const std::string& name) {
  static const Safetensors kFixtures("tests/data/images");
  return decoded(kFixtures.tensors().at(name));
}

Floats encode(vision::Tower& tower, ops::Device& device, const vision::Pixels& pixels, int first = 0) {
  for (tower.begin(pixels, first); tower.is_busy();) tower.advance();
  Floats ring(tower.options().ring_rows * tower.row_bytes() / sizeof(float));
  device.download(std::as_writable_bytes(std::span(ring)), tower.rows());
  const std::size_t width = tower.row_bytes() / sizeof(float);
  std::ranges::rotate(ring, ring.begin() + static_cast<int>(first * width));
  ring.resize(pixels.size.width * pixels.size.height / 1024 * width);
  return ring;
}

double dot(const Floats& a, const Floats& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

Floats operator-(Floats a, const Floats& b) {
  std::ranges::transform(a, b, a.begin(), std::minus());
  return a;
}

// A wrong GELU moves the result less than rounding does. But rounding is no likelier to go the fault's way than any
// other, so this share is near 0 without the fault, and near 1 with it.
void expect_no_part_of(const Floats& error, const Floats& fault, const std::string& name) {
  EXPECT_LT(std::abs(dot(error, fault) / dot(fault, fault)), 0.3) << name;
}

class Images : public OnDevice {
 protected:
  static std::unique_ptr<ops::Device> device() {
    std::vector<std::string> notes;
    return open_device(options(), notes);
  }

  static EngineOptions seeing() {
    static TemporaryFolder folder;
    static const fs::path kTower = as_mmproj(test_tower("tiny")).write(folder.path());
    EngineOptions all = options();
    all.mmproj = kTower;
    all.image_max_tokens = 256;
    all.context_tokens = 2048;
    return all;
  }

  // The images, and then one of the pocket model's questions.
  static Request asking(const Engine& engine, const std::vector<std::string>& names, int lead = 70) {
    Request request = sampled(random_tokens(lead, 1), 24, 7);
    for (const std::string& name : names) {
      add_picture(request, engine, name);
      request.prompt = request.prompt + random_tokens(3, 2);
    }
    request.prompt = request.prompt + cases()[0].prompt;
    return request;
  }

  static void expect_rows(const fs::path& model, const std::string& name) {
    const Checkpoint checkpoint(model);
    const auto own = device();
    vision::Tower tower(*vision::TowerFiles::find(checkpoint), *own, {.max_tokens = 256, .ring_rows = 256});
    Floats all;
    for (const char* file : kPictures) {
      std::ranges::copy(encode(tower, *own, *picture(vision::ImageReader(256), file)->pixels("")),
                        std::back_inserter(all));
    }
    Floats rows;
    for (std::size_t at = 0; at < all.size(); at += 12 * 256) rows.insert(rows.end(), &all[at], &all[at] + 256);
    const Floats expected = stored(name + ".rows");
    ASSERT_EQ(rows.size(), expected.size());
    const Floats error = rows - expected;
    EXPECT_LT(std::sqrt(dot(error, error) / dot(expected, expected)), 3e-3);
    expect_no_part_of(error, stored(name + ".rows.axes"), "axes");
    // A GPU rounds too much for so small a fault to show in so few rows. Which GELU goes where is written once for both
    // devices, and each device's own two are tested below.
    if (GetParam() != DeviceChoice::Cpu) return;
    for (const std::string fault : {"block_gelu", "merger_gelu"}) {
      expect_no_part_of(error, stored(fmt::format("{}.rows.{}", name, fault)), fault);
    }
  }

  static void expect_logprobs(const fs::path& model, const std::string& name) {
    constexpr int kReply = 6;
    constexpr int kVocabulary = 200;
    Engine engine(model, {.device = GetParam(), .threads = 1, .context_tokens = 512, .image_max_tokens = 256});
    const Floats tokens = stored(name + ".tokens");
    Request request{.sampling = {.temperature = 0}, .max_tokens = kReply, .top_logprobs = 20, .score_prompt = true};
    while (request.prompt.size() < tokens.size() - kReply) {
      const auto token = static_cast<TokenId>(tokens[request.prompt.size()]);
      token == kPlaceholder ? add_picture(request, engine, kPictures.at(request.images.size()))
                            : request.prompt.push_back(token);
    }
    Reply reply = generate(engine, request);
    ASSERT_EQ(reply.ids(), std::vector<TokenId>(tokens.end() - kReply, tokens.end())) << reply.summary.error;
    reply.tokens.insert(reply.tokens.begin(), reply.prompt_scores.begin(), reply.prompt_scores.end());
    Floats ours;
    std::vector<int> places;
    for (int row = 0; const float position : stored(name + ".positions")) {
      for (const auto [token, logprob] : reply.tokens.at(static_cast<int>(position) - 1).alternatives) {
        ours.push_back(logprob);
        places.push_back(row * kVocabulary + token);
      }
      ++row;
    }
    const auto picked = [&](const std::string& key) {
      Floats some(places.size());
      std::ranges::transform(places, some.begin(), [all = stored(name + key)](int place) { return all.at(place); });
      return some;
    };
    const Floats error = ours - picked(".logprobs");
    EXPECT_LT(std::sqrt(dot(error, error) / dot(ours, ours)), GetParam() == DeviceChoice::Cpu ? 1e-3 : 5e-3);
    for (const std::string fault : {"axes", "offset", "reply_offset"}) {
      expect_no_part_of(error, picked(".logprobs." + fault), fault);
    }
  }
};
OUTRIDER_ON_EACH_DEVICE(Images);

TEST_P(Images, MatchTransformersAtEveryWidthFromAFolderAndAnMmproj) {
  for (const char* name : {"small", "medium", "large"}) {
    const TemporaryFolder folder;
    const TemporaryFolder gguf;
    fs::rename(as_mmproj(test_tower(name)).write(gguf.path()), gguf.path() / "mmproj-F16.gguf");
    for (const fs::path& model : {with_tower(as_folder(test_model("dense")), test_tower(name)).write(folder.path()),
                                  as_gguf(test_model("dense")).write(gguf.path())}) {
      SCOPED_TRACE(testing::Message() << name << " in " << model);
      expect_rows(model, name);
      expect_logprobs(model, name);
    }
  }
}

// Its n-gram layer hashes the placeholders, and its indexer turns by all three axes.
TEST_P(Images, MatchTransformersInAModelWithResidualStreams) {
  const TemporaryFolder folder;
  expect_logprobs(with_tower(as_folder(test_model("qwen4")), test_tower("small")).write(folder.path()), "qwen4");
}

// Around -3 the two differ by a tenth. Zero weights make the bias their input, and an identity gives floats back.
TEST_P(Images, PassThroughTheGeluThatIsAskedFor) {
  constexpr int kSide = 64;
  const auto own = device();
  std::vector<std::uint16_t> ones(kSide * kSide);
  Floats inputs(kSide);
  for (int i = 0; i < kSide; ++i) {
    ones[i * kSide + i] = f16_from_float(1);
    inputs[i] = static_cast<float>(i - 32) / 10;
  }
  const auto buffer = [&] { return own->allocate(sizeof(float) * kSide * kSide); };
  const ops::Buffer zeros = buffer();
  const ops::Buffer identity = buffer();
  const ops::Buffer bias = buffer();
  const ops::Buffer activations = buffer();
  const ops::Buffer out = buffer();
  const auto floats = [](const ops::Buffer& memory) { return reinterpret_cast<const float*>(memory.get()); };
  own->vision()->write_weights(identity.get(), ones, kSide);
  own->upload(bias.get(), std::as_bytes(std::span(inputs)));
  using Output = ops::LinearOutput;
  for (const Output gelu : {Output::GeluTanh, Output::GeluErf}) {
    own->vision()->apply(ops::Linear{zeros.get(), 1, zeros.get(), floats(bias), kSide, kSide, gelu, activations.get()});
    own->vision()->apply(
        ops::Linear{activations.get(), 1, identity.get(), floats(zeros), kSide, kSide, Output::Floats, out.get()});
    std::array<float, kSide> results{};
    own->download(std::as_writable_bytes(std::span(results)), out.get());
    for (int i = 0; i < kSide; ++i) {
      const double x = inputs[i];
      const double turn = gelu == Output::GeluErf
                              ? std::erf(x / std::sqrt(2))
                              : std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x));
      const double expected = 0.5 * x * (1 + turn);
      EXPECT_NEAR(results[i], expected, 1e-3 * std::abs(expected)) << x;
    }
  }
}

// The image takes several pieces, which a sparing tower cuts elsewhere.
TEST_P(Images, NeedNoPinnedMemory) {
  const TemporaryFolder folder;
  const auto files = vision::TowerFiles::find(Checkpoint(kPocket), as_mmproj({"", 576, 8, 80, 1}).write(folder.path()));
  vision::Pixels pixels({64, 96});
  std::ranges::fill(pixels.rgb, 77);
  ScopedStandIn card;
  card->pinned_limit = 0;
  const auto own = device();
  vision::Tower resident(*files, *own, {.max_tokens = 256, .ring_rows = 256});
  vision::Tower sparing(*files, *own, {.max_tokens = 256, .ring_rows = 256, .sparing = true});
  EXPECT_EQ(encode(sparing, *own, pixels), encode(resident, *own, pixels));
}

TEST_P(Images, HaveTheSameRowsWhereverTheTowerLives) {
  const TemporaryFolder folder;
  const Checkpoint checkpoint(kPocket);
  const auto files = vision::TowerFiles::find(checkpoint, as_mmproj({"", 576, 8, 80, 1}).write(folder.path()));
  vision::Pixels pixels({35 * 32, 17 * 32});
  for (std::size_t i = 0; i < pixels.rgb.size(); ++i) pixels.rgb[i] = i * i / 977;
  const auto own = device();
  vision::Tower resident(*files, *own, {.max_tokens = 600, .ring_rows = 600});
  vision::Tower sparing(*files, *own, {.max_tokens = 600, .ring_rows = 700, .sparing = true});
  const Floats rows = encode(resident, *own, pixels);
  EXPECT_EQ(encode(sparing, *own, pixels, 333), rows);
  if (GetParam() == DeviceChoice::Cpu) return;

  const std::size_t free = own->memory().free;
  sparing.begin(pixels, 0);
  EXPECT_LT(own->memory().free, free);
  while (sparing.is_busy()) sparing.advance();
  EXPECT_EQ(own->memory().free, free);
  const auto cpu = ops::open_cpu({.threads = 1});
  vision::Tower reference(*files, *cpu, {.max_tokens = 600, .ring_rows = 600});
  const Floats error = encode(reference, *cpu, pixels) - rows;
  EXPECT_LT(std::sqrt(dot(error, error) / dot(rows, rows)), 3e-3);
}

TEST_P(Images, GiveTheSameTextWhateverTheDraftsTheCutsAndTheBatch) {
  // The second is longer than the ring of rows, and the leads move the pages' edges about within the images.
  const auto requests = [](const Engine& engine) {
    std::vector<std::string> many(12);
    for (int i = 0; i < 12; ++i) many[i] = kPictures.at(i % 3);
    return std::vector{asking(engine, {"wide", "tall"}), asking(engine, many, 5), asking(engine, {}),
                       asking(engine, {"large"}, 128), asking(engine, {"wide", "tall"})};
  };
  EngineOptions plain = seeing();
  plain.speculation.drafters = DrafterChoice::Off;
  plain.prefix_device_bytes = plain.prefix_host_bytes = 0;
  Engine alone(kPocket, plain);
  std::vector<Reply> expected;
  for (const Request& request : requests(alone)) expected.push_back(generate(alone, request));
  ASSERT_EQ(expected[1].tokens.size(), 24U) << expected[1].summary.error;

  EngineOptions drafting = seeing();
  drafting.draft = "tests/data/drafts/pocket-dflash";
  Engine engine(kPocket, drafting);
  for (const DrafterChoice drafter : {DrafterChoice::Mtp, DrafterChoice::Lookup, DrafterChoice::Draft}) {
    engine.set_speculation({drafter, 3});
    const std::vector<Reply> replies = generate_together(engine, requests(engine));
    for (std::size_t i = 0; i < replies.size(); ++i) EXPECT_EQ(replies[i].bits(), expected[i].bits()) << i;
    EXPECT_EQ(replies[1].summary.cached_tokens > 900, drafter != DrafterChoice::Mtp);
  }
  // Scores cut a prompt into short chunks.
  Request scored = requests(engine)[1];
  scored.score_prompt = true;
  EXPECT_EQ(generate(engine, scored).bits(), expected[1].bits());
}

// The pocket model was not trained on images, so they are noise before a question that it can still answer.
TEST_P(Images, LeaveDraftsAboutAsGoodAsNoiseInTextDoes) {
  EngineOptions drafting = seeing();
  drafting.draft = "tests/data/drafts/pocket-dflash";
  Engine engine(kPocket, drafting);
  for (const DrafterChoice drafter : {DrafterChoice::Mtp, DrafterChoice::Lookup, DrafterChoice::Draft}) {
    engine.set_speculation({drafter, 3});
    const auto accepted = [&](bool with_images) {
      std::vector<Request> requests;
      for (const Case& one : std::span(cases()).first(4)) {
        Request& request = requests.emplace_back(greedy(random_tokens(with_images ? 2 : 74, 1), 32));
        if (with_images) add_picture(request, engine, "wide");
        request.prompt = request.prompt + one.prompt;
      }
      std::int64_t sum = 0;
      for (const Reply& reply : generate_together(engine, requests)) sum += reply.summary.speculation.total.accepted;
      return static_cast<double>(sum);
    };
    const double after_text = accepted(false);
    EXPECT_GT(after_text, 0);
    EXPECT_GT(accepted(true), 0.75 * after_text) << static_cast<int>(drafter) << " " << after_text;
  }
}

TEST_P(Images, OfOneSizeNeverShareACachedPrefix) {
  Engine engine(kPocket, seeing());
  const Request other = asking(engine, {"wide-inverted"}, 330);
  const Reply cold = generate(engine, other);
  engine.clear_prefix_cache();
  const Request first = asking(engine, {"wide"}, 330);
  ASSERT_EQ(first.prompt, other.prompt);
  EXPECT_NE(generate(engine, first).bits(), cold.bits());
  const Reply after = generate(engine, other);
  EXPECT_LE(after.summary.cached_tokens, 330);
  EXPECT_EQ(after.bits(), cold.bits());
}

TEST_P(Images, AreNeitherDecodedNorEncodedAgainInTheNextTurn) {
  Engine engine(kPocket, seeing());
  Request turn = sampled(random_tokens(280, 1), 8, 7);
  add_picture(turn, engine, "large");
  turn.prompt = turn.prompt + random_tokens(9, 2);
  generate(engine, turn);
  turn.prompt = turn.prompt + random_tokens(40, 3);
  Request further = turn;
  add_picture(further, engine, "tall");
  further.prompt = further.prompt + random_tokens(9, 4);

  const Reply with_another = generate(engine, further);
  EXPECT_EQ(with_another.summary.cached_tokens, 320);  // inside the image
  const Reply again = generate(engine, turn);
  EXPECT_EQ(again.summary.cached_tokens, 320);
  EXPECT_EQ(engine.stats().images_decoded, 2);
  EXPECT_EQ(engine.stats().images_encoded, 2);

  turn.cache_scope = "another";
  further.cache_scope = "a third";
  EXPECT_EQ(generate(engine, turn).bits(), again.bits());
  EXPECT_EQ(generate(engine, further).bits(), with_another.bits());
  EXPECT_EQ(engine.stats().images_encoded, 5);
}

TEST_P(Images, ThatAreDamagedOrCancelledHoldUpNoOtherRequest) {
  Engine engine(kPocket, seeing());
  const Request good = asking(engine, {"tall"});
  Request damaged = asking(engine, {"wide"}, 3);
  const std::string file(MappedFile("tests/data/images/wide.png").text().substr(0, 200));
  damaged.images[0].image = engine.image_reader()->read(file, "the photo");
  Pending cancelled(engine, asking(engine, {"large", "wide"}, 1));
  Pending failing(engine, damaged);
  Pending served(engine, good);
  engine.cancel(cancelled.id());
  cancelled.wait();
  EXPECT_THAT(failing.wait().summary.error, HasSubstr("the photo is a damaged PNG"));
  EXPECT_EQ(served.wait().tokens.size(), 24U);

  damaged.images[0].first = static_cast<int>(damaged.prompt.size()) - 5;
  EXPECT_THAT([&] { engine.submit(damaged, {}); }, ThrowsMessage<std::invalid_argument>(HasSubstr("overlaps")));
}

TEST_P(Images, AreOffWithAReasonIfTheTowerIsAnotherModels) {
  TemporaryFolder folder;
  TestTower wider = test_tower("tiny");
  wider.output = 512;
  const fs::path tower = folder.path() / "mmproj-BF16.gguf";
  fs::rename(as_mmproj(wider).write(folder.path()), tower);
  fs::create_symlink(fs::absolute(kPocket), folder.path() / "pocket.gguf");
  const Engine blind(folder.path() / "pocket.gguf", options());
  EXPECT_FALSE(blind.sees());
  EXPECT_THAT(blind.notes(), Contains(HasSubstr("for a model of width 512, and this one has 256")));
  EngineOptions named = options();
  named.mmproj = tower;
  EXPECT_THROW(Engine(kPocket, named), FileError);

  fs::rename(as_mmproj(test_tower("tiny")).write(folder.path()), folder.path() / "mmproj-F32.gguf");
  const Engine engine(folder.path() / "pocket.gguf", options());
  EXPECT_THAT(engine.notes(), Contains("the vision tower is from mmproj-F32.gguf"));
  EXPECT_THAT(describe(engine.memory_plan()), HasSubstr("vision tower"));
}

TEST(TowerFiles, AreFoundByName) {
  using Names = std::vector<std::string>;
  const Names one{"M-Q8_0.gguf",     "Q4_K_M/M-Q4_K_M.gguf", "other/N-Q8_0.gguf",
                  "mmproj-F32.gguf", "mmproj-Q8_0.gguf",     "mmproj-model-f16.gguf"};
  const Names by_type{"mmproj-model-f16.gguf", "mmproj-F32.gguf", "mmproj-Q8_0.gguf"};
  EXPECT_EQ(tower_companions(one, one[0]), by_type);
  EXPECT_EQ(tower_companions(one, one[1]), by_type);
  EXPECT_EQ(tower_companions(one, one[2]), Names());
  const Names several{"Qwen3.5-9B-Q8_0.gguf", "Qwen3.6-27B-Q8_0.gguf", "Qwen3.5-27B-Q8_0.gguf",
                      "mmproj-Qwen3.5-9B-BF16.gguf", "Qwen3.6-27B.mmproj-Q8_0.gguf"};
  EXPECT_EQ(tower_companions(several, several[0]), Names{several[3]});
  EXPECT_EQ(tower_companions(several, several[1]), Names{several[4]});
  EXPECT_EQ(tower_companions(several, several[2]), Names());
}

// As in the published MLP of 4,304, the rows are whole groups of 16 but not whole blocks of 32.
TEST(TowerFiles, MayHoldNvfp4) {
  constexpr std::array kLevels{0.F, 0.5F, 1.F, 1.5F, 2.F, 3.F, 4.F, 6.F};
  FolderModel model = with_tower(as_folder(test_model("dense")), test_tower("tiny"));
  const std::string name = "model.visual.blocks.1.mlp.linear_fc2.weight";
  std::string codes(128 * 40, '\0');
  std::vector<std::uint16_t> expected(128 * 128);
  for (int i = 0; i < 128 * 80; ++i) {
    codes[i / 2] = static_cast<char>(codes[i / 2] | i % 7 << i % 2 * 4);
    expected[i / 80 * 128 + i % 80] = f16_from_float(kLevels[i % 7] * 2 * 0.25F);
  }
  model.tensors[name] = {"U8", {128, 40}, codes};
  model.tensors[name + "_scale"] = {"F8_E4M3", {128, 5}, std::string(128 * 5, 0x40)};
  model.tensors[name + "_scale_2"] = encoded_tensor(WeightType::F32, {}, std::array{0.25F});
  const TemporaryFolder folder;
  const Checkpoint checkpoint(model.write(folder.path()));
  EXPECT_EQ(vision::TowerFiles::find(checkpoint)->matrix(vision::Part::Down, 1, {128, 128}), expected);
}

}  // namespace
}  // namespace outrider::harness
