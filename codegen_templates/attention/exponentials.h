// The exponentials of ATen's attention, for arguments of at most 0.
#pragma once

#include "tuned/order.h"

namespace safe::tuned::attention {

// `exp_u20`, which whole vectors of scores take. Its power of two goes on in two factors.
SAFE_INLINE Floats vector_exp(Floats x) {
  const auto all = [](float value) SAFE_LAMBDA { return splat<lanes>(value); };
  x = larger_or_second(x, all(-0x1.5d58ap6f));
  const Floats twos = rounded<down>(fma(x, all(0x1.715476p0f), all(0.5f)));
  const Floats rest = fma(twos, all(-0x1.62e43p-1f), x);
  Floats series = fma(rest, all(0.00828929059f), all(0.0418978221f));
  series = fma(rest, series, all(0.166676521f));
  series = fma(rest, series, all(0.499991506f));
  series = fma(rest, series, all(0.999999701f));
  series = fma(rest, series, all(1.0f));
  const Floats half_power = (Floats)((Bits<Floats>)(twos + (0x1.8p23f + 126)) << 23);
  return series * half_power * 2.0f;
}

// `fexp_u20`, which takes its place in 16 bits. It builds a float's bits from a corrected logarithm.
SAFE_INLINE Floats rough_exp(Floats x) {
  const auto all = [](float value) SAFE_LAMBDA { return splat<lanes>(value); };
  const Floats twos = x * 0x1.715476p0f, fraction = twos - rounded<down>(twos);
  Floats correction = fma(fraction, all(-0.079204240219773236), all(-0.22433836478672356));
  correction = fma(fraction, correction, all(0.30354260500649682f));
  correction = fma(fraction, correction, all(0.00010703434948458272f));
  const Floats bits = fma(twos - correction, all(0x1p23f), all(127 * 0x1p23f));
  return x < -0x1.5d58ap6f ? Floats{} : (Floats)__builtin_convertvector(bits, Bits<Floats>);
}

[[gnu::noinline]] inline Floats exp_by_libm(Floats x) {
  double (*function)(double) = libm::exp;
  asm("" : "+r"(function));
  for (int i = 0; i < lanes; ++i) x[i] = function(x[i]);
  return x;
}

// The C library's double `exp`, rounded to float, which the other scores take. Any routine that is
// accurate to 40 bits rounds to the same float, unless the value lies very near a tie.
SAFE_INLINE Floats scalar_exp(Floats x) {
  using Doubles = Vec<double, lanes / 2>;
  const auto is_zero = x < -104.0f;
  if (any_lane(to_mask((x < -87.0f) & ~is_zero))) return exp_by_libm(x);  // a denormal result
  Bits<Doubles> is_near_tie{};
  const auto of_half = [&](HalfOf<Floats> narrow) SAFE_LAMBDA {
    const auto all = [](double value) SAFE_LAMBDA { return splat<lanes / 2>(value); };
    const Doubles wide = __builtin_convertvector(narrow, Doubles);
    const Doubles shifted = fma(wide, all(0x1.71547652b82fep0), all(0x1.8p52));
    const Doubles rest = fma(shifted - 0x1.8p52, all(-0x1.62e42fefa39efp-1), wide);
    constexpr double factorials[] = {362880, 40320, 5040, 720, 120, 24, 6, 2, 1, 1};
    Doubles series = all(1.0 / 3628800);
#pragma GCC unroll 10
    for (const double factorial : factorials) series = fma(series, rest, all(1 / factorial));
    const Bits<Doubles> bits = (Bits<Doubles>)series + ((Bits<Doubles>)shifted << 52);
    is_near_tie |= ((bits + (1 << 14)) & 0x1fff8000) == 0x10000000;
    return __builtin_convertvector((Doubles)bits, HalfOf<Floats>);
  };
  const Floats in_range = is_zero ? Floats{} : x;
  const HalfOf<Floats> low = of_half(half<0>(in_range)), high = of_half(half<1>(in_range));
  if (any_lane((Bits<Floats>)is_near_tie)) return exp_by_libm(x);
  const Floats joined =
      from_lanes<Floats>([&](int i) SAFE_LAMBDA { return i < lanes / 2 ? low[i] : high[i - lanes / 2]; });
  return is_zero ? Floats{} : joined;
}

}  // namespace safe::tuned::attention
