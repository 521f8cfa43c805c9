// Refuses to build under any flag that lets the compiler change a floating-point value.
#pragma once

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || \
    defined(__NO_SIGNED_ZEROS__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "inductor_safe kernels must not be built with fast math"
#endif

#if defined(__FLT_EVAL_METHOD__) && __FLT_EVAL_METHOD__ != 0 && __FLT_EVAL_METHOD__ != 16
#error "inductor_safe kernels must not be built with excess precision"
#endif

#if defined(__GCC_IEC_559) && __GCC_IEC_559 == 0
#error "inductor_safe kernels must not be built with fast math"
#endif

// No macro tells whether contraction is on, so it is switched off here as well as by the flags.
#ifdef __clang__
#pragma clang fp contract(off) reassociate(off)
#else
#pragma GCC optimize("fp-contract=off", "wrapv", "no-strict-aliasing")
#endif
