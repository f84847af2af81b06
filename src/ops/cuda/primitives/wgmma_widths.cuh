// WGMMA for any multiple of 16 input rows. It adds to the first of the accumulators, so widths can share them.
#pragma once

#include "ops/cuda/primitives/warpgroup.cuh"

namespace outrider::ops::cuda {

// clang-format off
#define OUTRIDER_FOUR(n) "+f"(s[n][0]), "+f"(s[n][1]), "+f"(s[n][2]), "+f"(s[n][3])
#define OUTRIDER_SUMS_16 OUTRIDER_FOUR(0), OUTRIDER_FOUR(1)
#define OUTRIDER_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define OUTRIDER_SUMS_32 OUTRIDER_SUMS_16, OUTRIDER_FOUR(2), OUTRIDER_FOUR(3)
#define OUTRIDER_SUMS_48 OUTRIDER_SUMS_32, OUTRIDER_FOUR(4), OUTRIDER_FOUR(5)
#define OUTRIDER_SUMS_64 OUTRIDER_SUMS_48, OUTRIDER_FOUR(6), OUTRIDER_FOUR(7)
#define OUTRIDER_SUMS_80 OUTRIDER_SUMS_64, OUTRIDER_FOUR(8), OUTRIDER_FOUR(9)
#define OUTRIDER_SUMS_96 OUTRIDER_SUMS_80, OUTRIDER_FOUR(10), OUTRIDER_FOUR(11)
#define OUTRIDER_SUMS_112 OUTRIDER_SUMS_96, OUTRIDER_FOUR(12), OUTRIDER_FOUR(13)
#define OUTRIDER_SUMS_128 OUTRIDER_SUMS_112, OUTRIDER_FOUR(14), OUTRIDER_FOUR(15)
#define OUTRIDER_SUMS_144 OUTRIDER_SUMS_128, OUTRIDER_FOUR(16), OUTRIDER_FOUR(17)
#define OUTRIDER_SUMS_160 OUTRIDER_SUMS_144, OUTRIDER_FOUR(18), OUTRIDER_FOUR(19)
#define OUTRIDER_SUMS_176 OUTRIDER_SUMS_160, OUTRIDER_FOUR(20), OUTRIDER_FOUR(21)
#define OUTRIDER_SUMS_192 OUTRIDER_SUMS_176, OUTRIDER_FOUR(22), OUTRIDER_FOUR(23)
#define OUTRIDER_SUMS_208 OUTRIDER_SUMS_192, OUTRIDER_FOUR(24), OUTRIDER_FOUR(25)
#define OUTRIDER_SUMS_224 OUTRIDER_SUMS_208, OUTRIDER_FOUR(26), OUTRIDER_FOUR(27)
#define OUTRIDER_SUMS_240 OUTRIDER_SUMS_224, OUTRIDER_FOUR(28), OUTRIDER_FOUR(29)
#define OUTRIDER_SUMS_256 OUTRIDER_SUMS_240, OUTRIDER_FOUR(30), OUTRIDER_FOUR(31)
#define OUTRIDER_NAMES_32 OUTRIDER_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define OUTRIDER_NAMES_48 OUTRIDER_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define OUTRIDER_NAMES_64 OUTRIDER_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define OUTRIDER_NAMES_80 OUTRIDER_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define OUTRIDER_NAMES_96 OUTRIDER_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define OUTRIDER_NAMES_112 OUTRIDER_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define OUTRIDER_NAMES_128 OUTRIDER_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define OUTRIDER_NAMES_144 OUTRIDER_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define OUTRIDER_NAMES_160 OUTRIDER_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define OUTRIDER_NAMES_176 OUTRIDER_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define OUTRIDER_NAMES_192 OUTRIDER_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define OUTRIDER_NAMES_208 OUTRIDER_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define OUTRIDER_NAMES_224 OUTRIDER_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define OUTRIDER_NAMES_240 OUTRIDER_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define OUTRIDER_NAMES_256 OUTRIDER_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define OUTRIDER_WIDTH(N, inputs)                                                                                \
  if constexpr (Rows == (N)) {                                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" OUTRIDER_NAMES_##N "}, " inputs      \
                 ", 1, 1, 1, 0;" : OUTRIDER_SUMS_##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(rows)     \
                 : "memory");                                                                                    \
  }

template <int Rows, std::size_t Groups>
  requires(Rows % 16 == 0 && Rows <= 8 * Groups)
OUTRIDER_DEVICE void wgmma_first(std::array<Sums, Groups>& s, const Fragment& a, std::uint64_t rows) {
  OUTRIDER_WIDTH(16, "{%8,%9,%10,%11}, %12")
  OUTRIDER_WIDTH(32, "{%16,%17,%18,%19}, %20")
  OUTRIDER_WIDTH(48, "{%24,%25,%26,%27}, %28")
  OUTRIDER_WIDTH(64, "{%32,%33,%34,%35}, %36")
  OUTRIDER_WIDTH(80, "{%40,%41,%42,%43}, %44")
  OUTRIDER_WIDTH(96, "{%48,%49,%50,%51}, %52")
  OUTRIDER_WIDTH(112, "{%56,%57,%58,%59}, %60")
  OUTRIDER_WIDTH(128, "{%64,%65,%66,%67}, %68")
  OUTRIDER_WIDTH(144, "{%72,%73,%74,%75}, %76")
  OUTRIDER_WIDTH(160, "{%80,%81,%82,%83}, %84")
  OUTRIDER_WIDTH(176, "{%88,%89,%90,%91}, %92")
  OUTRIDER_WIDTH(192, "{%96,%97,%98,%99}, %100")
  OUTRIDER_WIDTH(208, "{%104,%105,%106,%107}, %108")
  OUTRIDER_WIDTH(224, "{%112,%113,%114,%115}, %116")
  OUTRIDER_WIDTH(240, "{%120,%121,%122,%123}, %124")
  OUTRIDER_WIDTH(256, "{%128,%129,%130,%131}, %132")
}
// clang-format on

}  // namespace outrider::ops::cuda
