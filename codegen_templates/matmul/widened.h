// Products whose weights are int8, and become floats only as they are read.
#pragma once

#include "matmul/gemm_bf16_dot.h"
#include "matmul/gemm_swapped.h"
#include "matmul/gemv_axpy.h"
#include "matmul/gemv_dot.h"

namespace safe::tuned::widened {

template <class T>
int gemm(const int64_t* plan, const Call* call) {
  return matmul::run_gemm<matmul::InFloats<T, T, WholeFloat>>(plan, call, false);
}

template <class T>
int gemm_transposed(const int64_t* plan, const Call* call) {
  return matmul::run_gemm<matmul::InFloats<WholeFloat, T, T>>(plan, call, true);
}

template <class T>
int gemm_bf16_dot_transposed(const int64_t* plan, const Call* call) {
  return matmul::run_gemm<matmul::InPairs<WholeFloat>>(plan, call, true);
}

template <class T>
int gemm_swapped(const int64_t* plan, const Call* call) {
  return matmul::run_gemm<matmul::InSwappedFloats<T, T, WholeFloat>>(plan, call, false);
}

template <class T>
int gemm_swapped_transposed(const int64_t* plan, const Call* call) {
  return matmul::run_gemm<matmul::InSwappedFloats<WholeFloat, T, T>>(plan, call, true);
}

template <class T>
int gemm_swapped_skinny(const int64_t* plan, const Call* call) {
  return matmul::run_skinny<matmul::InSwappedFloats<T, T, WholeFloat>>(plan, call);
}

template <class T>
int gemm_skinny(const int64_t* plan, const Call* call) {
  return matmul::run_skinny<matmul::InFloats<T, T, WholeFloat>>(plan, call);
}

template <class T>
int gemv_dot(const int64_t* plan, const Call* call) {
  return matmul::gemv_dot<T, false, WholeFloat>(plan, call);
}

template <class T>
int gemv_swapped(const int64_t* plan, const Call* call) {
  return matmul::gemv_dot<T, false, WholeFloat, true>(plan, call);
}

template <class T>
int gemv_axpy(const int64_t* plan, const Call* call) {
  return matmul::gemv_axpy<T, false, WholeFloat>(plan, call);
}

}  // namespace safe::tuned::widened
