// The approximations inside oneDNN's GELU, which ATen calls for contiguous float tensors.
#pragma once

#include "simd/arithmetic.h"
#include "math/arm.h"

namespace safe {

// oneDNN's float exponential, step for step, for x of at most 0. It flushes small results to zero.
template <class V>
SAFE_INLINE V onednn_exp(V x) {
  const auto all = [](float value) SAFE_LAMBDA { return splat<lanes_of<V>>(value); };
  const V twos = rounded<down>(x * 0x1.715476p0f + 0.5f);
  const V rest = fma(twos, all(-0x1.62e43p-1f), x);
  V series = fma(all(0.00828929059f), rest, all(0.0418978221f));
  series = fma(series, rest, all(0.166676521f));
  series = fma(series, rest, all(0.499991506f));
  series = fma(series, rest, all(0.999999701f));
  series = fma(series, rest, all(1.0f));
  const auto exponent = (Bits<V>)(twos + 0x1.8p23f) << 23;
  return (V)(((Bits<V>)series + exponent) & (twos > -126.0f));
}

// The bits of oneDNN's coefficients, by degree and by piece. Each power of two has four pieces.
alignas(64) constexpr uint32_t erf_pieces[6][32] = {
    {0, 0x32827792, 0x3381cc0c, 0x34523d4a, 0x351ac44d, 0x35f36d88, 0x36ee8229,
     0x37b8a3bb, 0x3867a213, 0x3940033b, 0x3a2a5a1d, 0x3ae35863, 0x3b7828f2, 0x3c08b14b,
     0x3c515ed3, 0xbb503236, 0xbd8d8e5e, 0xbe8abcd9, 0xbf0c19a2, 0xbeccb328, 0x3e176ced,
     0x3f470d99, 0x3f7abb28, 0x3f800000},
    {0, 0x3f4c421f, 0x3f4c4207, 0x3f4c41cb, 0x3f4c413b, 0x3f4c3fad, 0x3f4c3a2f,
     0x3f4c2d40, 0x3f4c146a, 0x3f4bc341, 0x3f4ad08c, 0x3f48f8cf, 0x3f45fac7, 0x3f404e07,
     0x3f3b980f, 0x3f48dff3, 0x3f78b21b, 0x3fbb0704, 0x40019c32, 0x3fe536d6, 0x3f81331e,
     0x3e6c8684, 0x3c98f936},
    {0, 0x3735e4cf, 0x37f2ff89, 0x388c23be, 0x3917535c, 0x39ab2ab0, 0x3a60fadb,
     0x3af9b960, 0x3b6e5491, 0x3c0a4ec5, 0x3ca5aa8c, 0x3d2138d9, 0x3d8737d4, 0x3ddfb660,
     0x3e0f27ab, 0x3d94004b, 0xbe0efdeb, 0xbf1d96c3, 0xbf89db58, 0xbf6d9897, 0xbef69fb8,
     0xbdc4f8a8, 0xbbde6422},
    {0, 0xbe084570, 0xbe08639b, 0xbe089837, 0xbe08f409, 0xbe09ab95, 0xbe0b66d0,
     0xbe0e400a, 0xbe124df8, 0xbe1bde02, 0xbe2f19c9, 0xbe4931bf, 0xbe685fbc, 0xbe89c95f,
     0xbe96cbca, 0xbe8044aa, 0xbe0550f2, 0x3dcfd6a1, 0x3e94c826, 0x3e79345f, 0x3decec91,
     0x3ca46568, 0x3aa1e00a},
    {0, 0x39f097a3, 0x3a5845dc, 0x3ab1fa35, 0x3b0cefb8, 0x3b653ab6, 0x3bcae527,
     0x3c221712, 0x3c6c5840, 0x3cc0a703, 0x3d1dcc19, 0x3d63656d, 0x3d955907, 0x3dbf9910,
     0x3dd53f69, 0x3db7dcef, 0x3d639ebe, 0xba6ede48, 0xbd22be69, 0xbd041cf1, 0xbc64f5ab,
     0xbb097a32, 0xb8ebf380},
    {0, 0x3c9b6050, 0x3c978d11, 0x3c92e850, 0x3c8d058b, 0x3c848454, 0x3c6cd623,
     0x3c4c824b, 0x3c2a7935, 0x3be0b390, 0x3b0651ac, 0xbb232f53, 0xbbd42fa0, 0xbc2c5366,
     0xbc492c9e, 0xbc2a7aa6, 0xbbd55d04, 0xba823a76, 0x3b102aa8, 0x3ae25a7e, 0x3a31f792,
     0x38b84375, 0x3689bb5a},
};

template <class V>
SAFE_INLINE V erf_coefficient(int degree, Bits<V> piece) {
  const uint32_t* const row = erf_pieces[degree];
#ifdef SAFE_AVX512
  if constexpr (sizeof(V) == 64) {
    V chosen = read_vector<V>(row);
    asm("vpermt2ps %2, %1, %0" : "+v"(chosen) : "v"(piece), "v"(read_vector<V>(row + 16)));
    return chosen;
  }
#endif
  return from_lanes<V>([&](int i) SAFE_LAMBDA { return bit_cast<float>(row[piece[i]]); });
}

// erf(x / sqrt(2)) as oneDNN has it with AVX-512: a polynomial for each piece of the axis.
template <class V>
SAFE_INLINE V onednn_erf_by_pieces(V x) {
  constexpr int32_t first_edge = 0x3de00001, saturated = 23;
  const V size = magnitude(x);
  const Bits<V> counted = ((Bits<V>)size - first_edge) >> 21, first = Bits<V>{} + 1;
  const Bits<V> piece =
      size <= 0x1.62b9dcp2f ? (counted < first ? first : counted) : Bits<V>{} + saturated;
  V series = erf_coefficient<V>(5, piece);
#pragma GCC unroll 5
  for (int degree = 4; degree >= 0; --degree) {
    series = fma(series, size, erf_coefficient<V>(degree, piece));
  }
  return flip_by_sign(series, x);
}

}  // namespace safe
