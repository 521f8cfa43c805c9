"""The faults that `plant_faults` plants. Each is one edit, with the tests that should notice it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    name: str
    file: str
    right: str
    wrong: str
    tests: str


def _area(area: str, folder: str, *rows: tuple[str, str, str, str, str]) -> list[Fault]:
    return [
        Fault(f"{area}: {name}", f"{folder}/{file}", right, wrong, f"tests/{tests}")
        for name, file, right, wrong, tests in rows
    ]


_PROMOTION = "forms/test_promotion.py"
_REDUCTIONS = "forms/test_reductions.py::test_"
_ADMISSION = "kernels/test_admission.py::test_"
_AUTOGRAD = "execution/test_autograd.py"
_PER_GRAPH = "verification/test_per_graph.py"

FAULTS = [
    *_area("forms", "inductor_safe/forms",
        ("alpha's zero keeps its sign", "arithmetic.py", "-scale if call.is_float(alpha) else 0 - scale", "-scale", _PROMOTION),
        ("a single factor is rounded to 16 bits", "arithmetic.py", "if is_single and call.dtype in HALF_FLOATS", "if False", _PROMOTION),
        ("floor division truncates", "arithmetic.py", "quotient - 1, quotient)", "quotient, quotient)", "forms/test_table.py::test_every_form_gives_atens_bits_on_its_probes[int32]"),
        ("a tail is half as long", "tails.py", "vectorised = 2 * call", "vectorised = call", "forms/test_tails.py"),
        ("two broadcast operands are vectorised", "tails.py", "steps.count(0) > 1", "steps.count(0) > 0", "forms/test_tails.py::test_broadcast_and_strided_operands_take_atens_other_loops"),
        ("clamp loses NaN", "comparisons.py", "larger_or_second(low, x)", "larger_or_second(x, low)", "regressions/test_special_values.py -k native"),
    ),
    *_area("reducers", "codegen_templates",
        ("the cascade carries late", "reduce/sums.h", "power(greater_of(4, ceil_log2", "power(greater_of(5, ceil_log2", _REDUCTIONS + "rows_of_every_width"),
        ("threads' totals are not rounded", "reduce/sums.h", "cast<Stored, T>(splat<4>(totals[i]))[0]", "totals[i]", _REDUCTIONS + "totals_on_one_to_four_threads"),
        ("a maximum drops a NaN in its second vector", "reduce/extremes.h", "sum += a + b;", "sum += a;", _REDUCTIONS + "nans_and_infinities"),
        ("a tie of zeros is decided", "reduce/extremes.h", "undecided = result == 0 && signs_ == both_zeros;", "", _REDUCTIONS + "a_tie_between_the_two_zeros_is_left_to_aten"),
        ("columns split anywhere", "reduce/columns.h", "edge - edge % line;", "edge;", _REDUCTIONS + "columns_on_one_to_four_threads"),
    ),
    *_area("microkernels", "codegen_templates",
        ("a result of -0 is not in doubt", "tuned/results.h", " | to_mask(least_signed_ == INT32_MIN))", ")", _ADMISSION + "results_that_an_order_does_not_settle_are_declined"),
        ("an underflow is not watched", "tuned/results.h", "float> ? underflow : 0;", "float> ? 0 : 0;", _ADMISSION + "a_zero_beside_padding_is_in_doubt_until_eager_is_known_to_give_plus_zero"),
        ("the bias of a tile's first row serves all", "tuned/tile.h", "bias.data + i * bias.row + j", "bias.data + j", "kernels/test_microkernels.py"),
        ("a row of padding is not cleared", "conv/planes.h", "        clear_up_to(at);\n", "", "kernels/test_microkernels.py"),
        ("weights that meet only zeros may be infinite", "conv/sparse_tiles.h", "nans[0] + nans[1] + nans[2] + nans[3] + 1", "Floats{} + 1", "kernels/test_sparse_convolutions.py"),
        ("masked values may overflow", "attention/backward.h", " * 0x1p92f", "", "kernels/test_attention_backward.py"),
        ("attention declines every call", "attention/flash.h", "is_odd ? splat<lanes>(infinity) : factor", "splat<lanes>(infinity)", "kernels/test_sites.py"),
        ("VNNI's offsets stay in the sums", "matmul/gemm_int8.h", "(Ints)sums[i][j] - total)", "(Ints)sums[i][j])", "kernels/test_quantized.py"),
        ("an estimate's margin is too narrow", "math/estimates.h", "fma(head, row[margin], tail)", "fma(head, row[margin] * 0.25f, tail)", "forms/test_estimates.py::test_a_sample_of_all_inputs_has_mkls_bits"),
        ("a replica fuses a product that MKL rounds", "math/replicas.h", "series * r + LnSeries::rows[0][k]", "fma(series, r, all(LnSeries::rows[0][k]))", "forms/test_estimates.py::test_a_sample_of_all_inputs_has_mkls_bits"),
        ("the last epilogue is dropped", "tuned/team.h", "    run_epilogue(waiting_);\n", "", "kernels/test_sites.py"),
        ("a key forgets alignment", "tuned/call.h", " | uintptr_t(data) % 64;", ";", "kernels/test_sites.py::test_a_launch_holds_only_for_its_alignment_and_settings"),
    ),
    *_area("tuning", "inductor_safe",
        ("a range is trusted unconfirmed", "kernels/sums.py", "self._wrong(stages, piece, problem.rounds) is None", "not mend", "kernels/test_tuning.py"),
        ("one probe is enough", "kernels/sums.py", "self._wrong(stages, piece, problem.rounds)", "self._wrong(stages, piece, 1)", "kernels/test_admission.py"),
        ("frozen weights are not sampled", "kernels/frozen.py", "then != now", "False", "kernels/test_frozen.py"),
        ("a view's sizes are not in its key", "selection/tuned_calls.py", "symbols.update(size.free_symbols)", "pass", "kernels/test_sites.py::test_views_of_one_tensor_are_told_apart_by_the_sizes_that_cut_them"),
    ),
    *_area("Inductor engine", "inductor_safe/engines/inductor",
        ("sizes are not checked", "segment_lowering.py", '"size_asserts": True', '"size_asserts": False', "engines/inductor/test_engine.py"),
        ("a value is computed from what was overwritten", "segment_lowering.py", "elif value.now.reads.intersection(buffers):", "elif False:", "engines/inductor tests/regressions/test_aliasing.py"),
        ("kernels run while denormals are flushed", "compiled.py", "if fits and not flushes_denormals():", "if fits:", "engines/inductor/test_engine.py"),
        ("tuned calls stay ATen's", "compiled.py", "{} if inductor_config.cpp_wrapper else selection.tuned", "{}", "kernels/test_sites.py::test_every_family_runs_on_both_engines_while_sizes_change[inductor]"),
    ),
    *_area("recorder", "inductor_safe/capture",
        ("fake strides are trusted", "recorder.py", "if not tensors or not _fake_layout_is_in_doubt(op, tensors):", "if True:", "capture/test_tracing.py::test_fake_strides_are_the_real_ones"),
        ("batch norm hides its writes", "recorder.py", 'name == "native_batch_norm" and args[5]', "False and args[5]", "capture/passes/test_mutation.py::test_the_recording_says_that_batch_norm_writes_its_statistics"),
        ("a literal tensor is shared between calls", "recorder.py", "self.emit(aten.clone.default, args", "self.emit(aten.alias.default, args", "capture/test_tracing.py::test_a_literal_tensor_is_new_in_every_call"),
        ("one_hot is traced", "interception.py", '{"one_hot", "quantile"', '{"quantile"', "regressions/test_founding.py::test_one_hot_refuses_a_class_out_of_range[native]"),
        ("addends come oldest first", "edges.py", "-node._sequence_nr()", "node._sequence_nr()", _AUTOGRAD),
        ("a size of one is a symbol", "signature.py", 'f"v[{index}] >= 2"', '"True"', "capture/test_tracing.py::test_a_changing_size_that_becomes_one_gets_a_trace_of_its_own"),
    ),
    *_area("autograd node", "inductor_safe/execution",
        ("missing gradients become zeros", "autograd/node.py", "set_materialize_grads(False)", "set_materialize_grads(True)", _AUTOGRAD + "::test_one_forward_program_serves_every_set_of_gradients"),
        ("a retained graph is freed", "autograd/node.py", "if not get_current_graph_task_keep_graph():", "if True:", _AUTOGRAD + "::test_a_graph_is_freed_unless_retained"),
        ("the backward program forgets autocast", "autograd/node.py", "BackwardRequest.of(incoming, Autocast.current())", "BackwardRequest.of(incoming, self.request.ambient.autocast)", _AUTOGRAD + "::test_backward_inside_autocast"),
        ("a repetition draws anew", "autograd/repetition.py", "drawing_from(state)", "drawing_from(None)", _AUTOGRAD + "::test_first_derivative_with_create_graph_repeats_the_same_draws"),
        ("hooks on inner outputs are not served", "autograd/node.py", "if self._has_output_hooks else None", "if False else None", "execution/test_inner_gradients.py"),
    ),
    *_area("checker", "inductor_safe",
        ("NaNs differ", "tensors/bits.py", " or not differing(a, b).any()", "", "tensors/test_bits.py"),
        ("gradients' strides are ignored", "verification/replay/observation.py", "compare_leaves(got, want, strides=True)", "compare_leaves(got, want, strides=False)", "verification/test_per_function.py::test_gradients_with_equal_values_can_differ"),
        ("shared memory is ignored", "verification/replay/observation.py", "if actual.memory.get(label, owner) != owner:", "if False:", "verification/test_per_function.py"),
        ("an error settles the check", "verification/per_graph.py", 'if report.status == "agrees" and expected.error:', "if False:", _PER_GRAPH + "::test_an_error_reaches_the_caller_and_the_next_call_is_checked"),
        ("any unsteady output hides the rest", "verification/judge.py", "if d.where not in unsteady)", "if not unsteady)", _PER_GRAPH + "::test_uninitialised_memory_does_not_hide_a_fault_beside_it"),
    ),
    *_area("cache keys", "inductor_safe",
        ("no ambient state", "execution/building.py", 'f"{request.ambient} {request.weights}', 'f"{request.weights}', "execution/test_cache.py"),
        ("no thread count", "execution/building.py", ' {torch.get_num_threads()}"', '"', "execution/test_cache.py"),
        ("no signature", "execution/building.py", " {signature} ", " ", "execution/test_cache.py"),
        ("no engine", "execution/building.py", " {engine.key} ", " ", "execution/test_cache.py"),
        ("guards are not asked", "execution/cache.py", "if guard.holds(values):", "if True:", "execution/test_cache.py"),
        ("no variables", "host/determinants.py", '"variables", overrides.variables,', '"variables", tuple,', "environment/test_stale_caches.py::test_a_warm_cache_follows[a_variable]"),
        ("no checksum", "cache/files.py", "digest() != seal:", "digest() is None:", "cache/test_files.py"),
    ),
]  # fmt: skip
