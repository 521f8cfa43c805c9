"""Relatives of the reported programs. `relatives/` holds them, family by family.

Each is a few lines of set-up, a function `f`, and a `change`. `f` is called twice before the change
and twice after it. Its results or errors are compared, and so are `log` and all that `seen` names.
A program may say how to `call` the function, how to `finish` a result, and how to `tidy` up.
"""

import textwrap

import pytest

from tests.dynamo.programs.harness import scenario
from tests.dynamo.programs.relatives import (
    classes,
    corners,
    identity,
    iterators,
    lookups,
    numbers,
    searches,
    semantics,
    stateful_objects,
    tensors,
    texts,
)

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, enum, functools, heapq, itertools
import math, operator, os, random, sys, types, torch, torch.nn.functional as F
from torch import nn
x = torch.linspace(-1, 2, 6)
args, seen, log = (), [], []
def change(): pass
call, finish, tidy = lambda run: run(x, *args), lambda y: y, lambda: None
class Box:
    def __init__(self, **given): self.__dict__.update(given)
"""
FAMILIES = (
    *(classes, corners, identity, iterators, lookups, numbers, searches, semantics),
    *(stateful_objects, tensors, texts),
)
# Eager raises in these, on purpose.
RAISE = {
    "assertion_after_a_lasting_write": AssertionError,
    "rows_written": RuntimeError,
    "object_with_an_index_that_is_multiplied_in_place": TypeError,
    "inference_tensor_written_outside": RuntimeError,
}
# Dynamo cannot resume in these, so Python runs the whole function.
NO_GRAPH = {
    *("attribute_dict", "contiguous_is_self", "copy_compared", "deque_changes_while_read"),
    *("descriptor_counts", "dict_and_its_keys", "finalizer", "given_iterator_drained"),
    *("globals_as_a_dict", "gradient_deleted", "gradient_of_wrong_shape", "group_is_stale"),
    *("hash_added", "index_error_caught", "key_with_own_equality", "locals_after_break"),
    *("match_object_by_position", "match_without_attribute", "metaclass_attribute"),
    *("method_set_on_class_inside", "object_and_its_dict", "returned_dict_iterator"),
    *("reversed_dict_sees_writes", "reversed_sees_writes", "rows_written", "set_order"),
    *("set_subclass_compared", "stop_inside_generator", "tuple_subclass_index"),
    *("two_instances_one_dict", "type_of_iterators", "weak_reference_made_inside"),
    *("tensor_in_list", "unread_generator_at_a_break", "nan_in_a_tuple", "nan_in_compared_lists"),
    *("text_of_a_new_object", "text_of_an_object_whose_list_was_written"),
    *("text_in_a_format_that_is_refused", "text_of_a_list_formatted_twice"),
    *("generator_replaced_after_a_break", "generator_started_and_dropped_after_a_break"),
    *("returned_expression", "generator_in_with", "generator_dropped_by_generator", "nan_counted"),
    *("generator_resumed_by_callee", "generator_kept_in_closure", "generator_kept_by_containers"),
    *("generator_searched_by_builtin", "deleted_attribute_appears", "deleted_attribute_is_gone"),
    *("nan_indexed", "generator_kept_in_global", "bound_methods_compared"),
    *("subclass_of_thread_local", "mode_kept_across_a_break", "truth_of_an_array"),
    *("autocast_bound_by_with", "attributes_assigned_as_a_dict", "loop_that_only_a_check_ends"),
    *("slice_as_a_key", "method_with_too_many_arguments", "key_without_a_hash"),
    *("error_of_a_partial_is_caught", "argument_given_twice", "subclass_of_ordered_dict_is_asked"),
    *("float_as_a_bound", "variables_after_a_break", "list_put_into_itself"),
    *("list_put_into_a_tuple_in_itself", "initialiser_returns_a_value"),
    *("inference_tensor_written_outside", "set_meets_tensors", "returned_weak_reference"),
    *("nan_added_to_a_defaultdict", "sought_key_without_a_hash", "view_put_into_its_dict"),
    "text_of_an_index_error",
}


@pytest.mark.parametrize(
    ("name", "text"),
    [pytest.param(*entry, id=entry[0]) for family in FAMILIES for entry in family.PROGRAMS.items()],
)
def test_relative(name, text, caplog):
    @scenario(may_skip_capture=name in NO_GRAPH)
    def test(wrap):
        space = {}
        exec(PRELUDE + textwrap.dedent(text), space)
        run, results = wrap(space["f"]), []
        try:
            for step in range(4):
                if step == 2:
                    space["change"]()
                try:
                    result = space["finish"](space["call"](run))
                except RAISE.get(name, ()) as error:
                    result = type(error)
                results += [result, repr(space["seen"])]
        finally:
            space["tidy"]()
        return results, space["log"]

    test(caplog)
