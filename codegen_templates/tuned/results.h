// Declines the calls on which two kernels could differ although they round in the same order.
//
// Libraries differ in whether a sum starts from +0, and in whether they multiply padding. Neither
// can change a finite result other than zero. Our sums start from -0, which adds nothing. So where
// we get +0, a library that adds more zeros gets +0 too, and a result of -0 is in doubt. If we add
// zeros of our own, as a convolution's padding does, +0 is in doubt as well. Once eager has been
// seen to turn a sum of -0s into +0, our sums start from +0.
//
// A library may also skip a term whose factor is zero. It then keeps a -0 that the bias or an
// underflow has brought in, so either puts +0 in doubt too.
//
// An infinity or a NaN in an operand always shows in some result, and that call is ATen's.
#pragma once

#include "tuned/order.h"

namespace safe::tuned {

class Doubts {
 public:
  SAFE_INLINE void look_at(Floats sums) {
    accumulate<true>(nans_, sums, Floats{});
    // As an integer, -0 is the least with a sign, and +0 the least without.
    least_signed_ = (Bits<Floats>)sums < least_signed_ ? (Bits<Floats>)sums : least_signed_;
    least_ = (Words<Floats>)sums < least_ ? (Words<Floats>)sums : least_;
  }
  SAFE_INLINE void look_at(Floats sums, int64_t count) {
    look_at(iota<Bits<Floats>>() < int32_t(lesser<int64_t>(count, lanes)) ? sums : Floats{} + 1);
  }
  bool any() const { return any_lane(to_mask(nans_ != nans_) | to_mask(least_signed_ == INT32_MIN)); }
  bool has_plus_zero() const { return any_lane(to_mask(least_ == 0)); }

 private:
  Bits<Floats> least_signed_{};
  Words<Floats> least_ = splat<lanes>(1u);
  Floats nans_{};
};

// Of `count` elements that lie `step` apart.
template <class T>
bool has_minus_zero(const T* from, int64_t step, int64_t count) {
  for (int64_t at = 0; at < (step ? count : 1); ++at) {
    if (bit_cast<int32_t>(broadcast<4>(from + at * step)[0]) == INT32_MIN) return true;
  }
  return false;
}

// The floating-point status of a thread, from when this is made until it ends.
//
// Products of bfloat16 are exact, so FMA matters only out of range. x86's instruction for them also
// takes every denormal for zero, be it an operand or a sum.
class Flags {
 public:
  template <class T>
  static constexpr unsigned to_watch() {
    if (std::is_same_v<T, BFloat16>) return denormal_operand | overflow | underflow;
    // No sum of float16 products underflows, though its store can.
    return std::is_same_v<T, float> ? underflow : 0;
  }

  explicit Flags(unsigned watched) : watched_(watched), before_(watched ? read() : 0) {
    if (watched) write((before_ & ~watched) | (watched & denormal_operand ? flush : 0));
  }
  ~Flags() {
    if (watched_) write(before_);
  }
  // In float32, an underflow matters only to a result of zero.
  bool raised(bool has_zero) const { return (watched_ & overflow || has_zero) && read() & watched_; }

  template <class Work>
  bool unwatched(Work work) const {
    if (!watched_) return work();
    const unsigned so_far = read();
    write(before_);
    const bool is_done = work();
    write(so_far);
    return is_done;
  }

 private:
#ifdef __aarch64__
  static constexpr unsigned denormal_operand = 0x80, overflow = 0x4, underflow = 0x8, flush = 0;
  static unsigned read() {
    uint64_t status;
    asm volatile("mrs %0, fpsr" : "=r"(status) : : "memory");
    return status;
  }
  static void write(uint64_t status) { asm volatile("msr fpsr, %0" : : "r"(status) : "memory"); }
#else
  // Flushing makes even an exact denormal result count as an underflow.
  static constexpr unsigned denormal_operand = 0x2, overflow = 0x8, underflow = 0x10;
  static constexpr unsigned flush = 0x8000;
  static unsigned read() { return __builtin_ia32_stmxcsr(); }
  static void write(unsigned status) { __builtin_ia32_ldmxcsr(status); }
#endif
  const unsigned watched_, before_;
};

}  // namespace safe::tuned
