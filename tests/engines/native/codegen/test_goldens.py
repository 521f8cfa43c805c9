"""A refactor leaves the kernels as they are. Accept a change with EXPECTTEST_ACCEPT=1."""

import textwrap

import pytest
import torch
from expecttest import assert_expected_inline
from torch.fx.experimental.proxy_tensor import make_fx

from inductor_safe.engines.native.codegen.wrapper import write_wrapper
from inductor_safe.engines.native.lowering.plan import plan_graph
from inductor_safe.forms.variants import Variant

pytestmark = pytest.mark.quick

AVX2 = Variant(vector_bytes=32, fused=True, math="inline", loose_chains=True)


def wrapper(fn, *args):
    module = make_fx(fn, tracing_mode="fake")(*args)
    plan = plan_graph(module.graph, lambda keys: dict.fromkeys(keys, AVX2), first_guess=AVX2)
    return write_wrapper(plan, module)


def loops(fn, *args):
    """The kernel from its first stage to the end of its last."""
    (kernel,) = wrapper(fn, *args).kernels
    lines = kernel.text.splitlines()
    first = next(k for k, line in enumerate(lines) if line.startswith("      for ("))
    return textwrap.dedent("\n".join(line for line in lines[first:] if line.startswith(" " * 6)))


def test_masks():
    text = loops(lambda x, y: (x.bool(), x > y), torch.empty(9, 100), torch.empty(100))
    assert_expected_inline(
        text,
        """\
for (int64_t p = begin, run; p < end; p += run) {
  run = end - p;
  constexpr int L = lanes_for<float>;
  const int64_t q0 = run_quotient<true>(p, 100, 1, run);
  const int64_t at1 = p + q0 * -100;
  each_vector<L, false>(run, false, [&](int64_t i, auto count) SAFE_LAMBDA {
    const auto v1 = load<L>(in0 + p + i, count);
    const auto v2 = cast<Bool, float>(v1);
    store(out0 + p + i, v2, count);
    const auto v3 = load<L>(in1 + at1 + i, count);
    const auto v4 = less(v3, v1);
    store(out1 + p + i, v4, count);
  });
}""",
    )


def test_bfloat16_is_rounded_after_every_op():
    x = torch.empty(100, dtype=torch.bfloat16)
    assert_expected_inline(
        loops(lambda x: x * 0.1 + 0.1, x),
        """\
for (int64_t p = begin, run; p < end; p += run) {
  run = end - p;
  constexpr int L = lanes_for<float>;
  const auto v2 = splat<L>(0.10000000149011612f);
  const auto v5 = splat<L>(0.10009765625f);
  each_vector<L, false>(run, false, [&](int64_t i, auto count) SAFE_LAMBDA {
    const auto v1 = load<L>(in0 + p + i, count);
    const auto v3 = v1 * v2;
    const auto v4 = round_clean_to_bfloat16(v3);
    const auto v6 = v4 + v5;
    const auto v7 = round_clean_to_bfloat16(v6);
    store(out0 + p + i, v7, count);
  });
}""",
    )


def test_a_row_reduction_between_two_stages():
    text = loops(lambda x: x / (x * x).sum(1, keepdim=True), torch.empty(9, 100))
    assert_expected_inline(
        text,
        """\
for (int64_t p = begin, run; p < end; p += run) {
  run = end - p;
  constexpr int L = lanes_for<float>;
  each_vector<L, false>(run, false, [&](int64_t i, auto count) SAFE_LAMBDA {
    const auto v1 = load<L>(in0 + p + i, count);
    const auto v2 = v1 * v1;
    write_vector(scratch0.data + (p - begin) + i, v2);
  });
}
declined |= !reduce_rows<CascadeSum<float, 32>>(scratch1.data, scratch0.data, last_result - first_result, length);
for (int64_t row = first_result; row < last_result; ++row) {
  for (int64_t done = 0, run; done < length; done += run) {
    const int64_t p = row * length + done;
    run = length - done;
    constexpr int L = lanes_for<float>;
    const auto v2 = broadcast<L>((scratch1.data - first_result) + row);
    each_vector<L, false>(run, false, [&](int64_t i, auto count) SAFE_LAMBDA {
      const auto v1 = load<L>(in0 + p + i, count);
      const auto v3 = v1 / v2;
      store(out0 + p + i, v3, count);
    });
  }
}""",
    )
