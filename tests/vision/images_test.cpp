// Decoding and resizing, against what tests/data/images/make_files.py stored, and on damaged files.
#include <gmock/gmock.h>
#include <sys/resource.h>
#include <unistd.h>
#include <zlib.h>

#include <fstream>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "vision/decode.h"
#include "vision/image.h"
#include "vision/resize.h"

namespace outrider::vision {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

struct Sample {
  std::string name;
  Size size;
  std::uint32_t checksum = 0;
  std::string file;
};

std::string read_file(const std::string& name) {
  return (std::ostringstream() << std::ifstream("tests/data/images/files/" + name, std::ios::binary).rdbuf()).str();
}

std::vector<Sample> samples() {
  std::vector<Sample> all;
  std::ifstream list("tests/data/images/files.txt");
  for (Sample sample; list >> sample.name >> sample.size.width >> sample.size.height >> sample.checksum;) {
    all.emplace_back(sample).file = read_file(sample.name);
  }
  EXPECT_GT(all.size(), 30U);
  return all;
}

std::uint32_t checksum(const Pixels& pixels) { return crc32_z(0, pixels.rgb.data(), pixels.rgb.size()); }

void put(std::string& file, std::size_t at, std::uint32_t value, int bytes, bool big_endian) {
  for (int i = 0; i < bytes; ++i) file[at + (big_endian ? bytes - 1 - i : i)] = static_cast<char>(value >> 8 * i);
}

// Otherwise a PNG's checksums would stop nearly all damage before it reaches the decoder.
void mend_png_checksums(std::string& file) {
  for (std::size_t at = 8; file.starts_with("\x89PNG") && at + 12 <= file.size();) {
    std::size_t length = 0;
    for (int i = 0; i < 4; ++i) length = length << 8 | static_cast<std::uint8_t>(file[at + i]);
    if (at + 12 + length > file.size()) return;
    put(file, at + 8 + length, crc32_z(0, reinterpret_cast<const Bytef*>(&file[at + 4]), length + 4), 4, true);
    at += 12 + length;
  }
}

// A file of each format whose header claims this size.
std::vector<std::string> claiming(int width, int height) {
  std::string png = read_file("clean.png");
  put(png, 16, width, 4, true);
  put(png, 20, height, 4, true);
  mend_png_checksums(png);
  std::string jpeg = read_file("progressive.jpg");
  put(jpeg, jpeg.find("\xFF\xC2") + 5, height << 16 | width, 4, true);
  std::string gif = read_file("palette.gif");
  put(gif, 6, height << 16 | width, 4, false);
  std::string webp = read_file("clean-animated.webp");
  put(webp, 24, width - 1, 3, false);
  put(webp, 27, height - 1, 3, false);
  return {png, jpeg, gif, webp};
}

TEST(Images, AreDecodedAsPillowShowsThem) {
  const std::uint32_t clean = checksum(decode(read_file("clean.png")));
  for (const Sample& sample : samples()) {
    SCOPED_TRACE(sample.name);
    const Pixels pixels = decode(sample.file);
    EXPECT_EQ(upright_size(sample.file), sample.size);
    EXPECT_EQ(pixels.size, sample.size);
    EXPECT_EQ(checksum(pixels), sample.checksum);
    EXPECT_EQ(checksum(pixels) == clean, sample.name.starts_with("clean"));
    // Phones append a video or a depth map.
    EXPECT_EQ(checksum(decode(sample.file + "\0\0\0 ftypmp42"s)), sample.checksum);
  }
}

TEST(Images, AreResizedAsTransformersDoes) {
  std::ifstream list("tests/data/images/resized.txt");
  Size size;
  Size expected;
  int cases = 0;
  for (std::uint32_t limit = 0, sum = 0;
       list >> size.width >> size.height >> limit >> expected.width >> expected.height >> sum; ++cases) {
    SCOPED_TRACE(testing::Message() << size.width << " x " << size.height);
    Pixels pixels(size);
    std::uint8_t* value = pixels.row(0);
    for (int y = 0; y < size.height; ++y) {
      for (int x = 0; x < size.width; ++x) {
        for (int c = 0; c < 3; ++c) *value++ = x * (3 + c) + y * (7 - 2 * c) + (x / 5 ^ y / 3) * 41;
      }
    }
    ASSERT_EQ(fitted_size(size, static_cast<int>(limit)), expected);
    EXPECT_EQ(checksum(resize(pixels, expected)), sum);
  }
  EXPECT_GT(cases, 10);
}

TEST(Images, KeepToTheLimitOnTokensInAnyShape) {
  std::mt19937 random(1);
  for (int i = 0; i < 100'000; ++i) {
    const int shorter = 1 + static_cast<int>(random() % (i % 2 == 0 ? 40 : 570));
    const int longer = shorter + static_cast<int>(random() % (shorter * (kMaxAspectRatio - 1) + 1));
    const Size size = fitted_size({longer, shorter}, kLowestTokenLimit);
    ASSERT_GE(size.height, kTokenSide) << longer << " x " << shorter;
    ASSERT_LE(size.width * size.height, kLowestTokenLimit * kTokenSide * kTokenSide) << longer << " x " << shorter;
  }
}

TEST(Images, AreRefusedByName) {
  const ImageReader reader(4096);
  const auto refuses = [&](const std::string& file, const std::string& problem) {
    EXPECT_THAT([&] { reader.read(file, "it")->check(""); }, ThrowsMessage<std::invalid_argument>(HasSubstr(problem)));
  };
  refuses("", "it is an empty file");
  refuses("hello", "it is of no image format that is known here; send JPEG, PNG, WebP or GIF");
  refuses("\0\0\0 ftypheic"s, "it is HEIC;");
  refuses("<svg/>", "it is SVG");
  refuses(read_file("clean.png").substr(0, 100), "it is a damaged PNG: the file is cut short");
  refuses(read_file("photo.jpg").substr(0, 800), "it is a damaged JPEG");
  refuses(read_file("clean.png") + std::string(kMaxImageBytes, ' '), "the limit is 32 MiB");
  for (const std::string& file : claiming(8040, 40)) refuses(file, "at most 200 times");

  std::string scans = read_file("progressive.jpg");
  const std::size_t first = scans.find("\xFF\xDA");
  const std::string scan = scans.substr(first, scans.find("\xFF\xC4", first) - first);
  for (int i = 0; i < 100; ++i) scans.insert(first, scan);
  refuses(scans, "it is a damaged JPEG");
}

TEST(Images, AreKnownByContentAndGridAndDecodedOnceInEachScope) {
  const ImageReader reader(4096);
  const std::string file = claiming(1000, 1000)[2];
  const auto image = reader.read(file, "one");
  EXPECT_EQ(image->digest(), reader.read(file, "other")->digest());
  EXPECT_NE(image->digest(), reader.read(file + ' ', "one")->digest());
  EXPECT_NE(image->digest(), reader.read(file, "one", 256)->digest());
  EXPECT_EQ(reader.decoded(), 0);
  image->check("a");
  reader.read(file, "other")->check("a");
  EXPECT_EQ(image->pixels("a")->size, (Size{992, 992}));
  EXPECT_EQ(reader.decoded(), 1);
  image->check("b");
  EXPECT_EQ(reader.decoded(), 2);
}

TEST(Images, AreBoundedInBytesOverAllRequests) {
  const std::string file = read_file("clean.png");
  const ImageReader reader(4096, 2 * file.size());
  const auto first = reader.read(file, "first");
  auto second = reader.read(file, "second");
  EXPECT_THROW(static_cast<void>(reader.read(file, "third")), TooManyImages);
  second.reset();
  EXPECT_EQ(reader.read(file, "third")->digest(), first->digest());
}

TEST(DamagedImages, ThatAreCutShortAreRefusedUnlessNoPixelIsLost) {
  for (const Sample& sample : samples()) {
    // Without its end, this one is a whole file that does not say how to turn it.
    if (sample.name == "clean-late-orientation.png") continue;
    for (std::size_t size = 0; size < sample.file.size(); size += size + 40 < sample.file.size() ? 7 : 1) {
      const std::vector<char> cut(sample.file.data(), sample.file.data() + size);
      try {
        ASSERT_EQ(checksum(decode({cut.data(), size})), sample.checksum) << sample.name << " cut at " << size;
      } catch (const BadImage&) {
        continue;
      }
    }
  }
}

TEST(DamagedImages, AreRefusedOrHaveTheSizeThatTheirHeaderGave) {
  const std::vector<Sample> all = samples();
  std::mt19937 random(1);
  int refused = 0;
  int decoded = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    std::string file = all[trial % all.size()].file;
    for (int edits = 1 + trial % 3; edits > 0; --edits) {
      const std::size_t at = random() % (random() % 2 == 0 ? file.size() : std::min<std::size_t>(file.size(), 64));
      const std::string& other = all[random() % all.size()].file;
      const std::size_t kind = random() % 5;
      if (kind == 0) file[at] = static_cast<char>(random());
      if (kind == 1) file[at] = static_cast<char>(file[at] ^ 1 << random() % 8);
      if (kind == 2) file.replace(at, 4, 4, random() % 2 == 0 ? '\0' : '\xFF');
      if (kind == 3) file.erase(at, 1 + random() % 8);
      if (kind == 4) file.insert(at, other.substr(random() % other.size(), random() % 64));
    }
    mend_png_checksums(file);
    const std::vector<char> exact(file.begin(), file.end());  // so that ASan sees a read past the end
    try {
      const Size size = upright_size({exact.data(), exact.size()});
      if (size.width * size.height > 1 << 18) continue;
      const Pixels pixels = decode({exact.data(), exact.size()});
      ASSERT_EQ(pixels.size, size) << "trial " << trial;
      ASSERT_EQ(pixels.rgb.size(), std::size_t{3} * size.width * size.height) << "trial " << trial;
      ++decoded;
    } catch (const BadImage&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 2000);
  EXPECT_GT(decoded, 2000);
}

// The process may grow by 16 MiB and run for a second.
TEST(DamagedImagesDeathTest, ThatClaimABillionPixelsAreRefusedAtOnce) {
  const auto refuse_all = [files = claiming(32'000, 32'000)] {
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit memory{pages * getpagesize() + (16 << 20), RLIM_INFINITY};
    const rlimit seconds{1, 1};
    if (setrlimit(RLIMIT_AS, &memory) != 0 || setrlimit(RLIMIT_CPU, &seconds) != 0) _exit(100);
    int refused = 0;
    for (const std::string& file : files) {
      try {
        decode(file);
      } catch (const BadImage& error) {
        refused += std::string_view(error.what()).starts_with("has 32000 x 32000 pixels") ? 1 : 0;
      }
    }
    _exit(refused);
  };
  EXPECT_EXIT(refuse_all(), testing::ExitedWithCode(4), "");
}

}  // namespace
}  // namespace outrider::vision
