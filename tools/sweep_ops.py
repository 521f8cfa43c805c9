"""Compares compiled with eager over PyTorch's own operator database.

    python tools/sweep_ops.py --dtype float32 --gradients
    python tools/sweep_ops.py --dtype int64 uint8 bool --part 1/3
    python tools/sweep_ops.py -k linalg --dynamic --no-kernels

Each operator's samples take turns: as given, non-contiguous, permuted, and with special values.
The exit status is 1 if any differs.
"""

from __future__ import annotations

import argparse
import itertools
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

if not __package__:
    sys.path.insert(0, str(Path(__file__).parents[1]))

from tools.comparison import Outcome, compare, first_difference, observe, random_gradient

# Their results are whatever the memory held.
UNINITIALISED = ("empty", "new_empty", "resize_", "resize_as_")
# LAPACK and the samplers may hang or write out of bounds when given NaN, in eager too.
NEED_FINITE_INPUTS = ("linalg", "svd", "pca", "pinverse", "matrix_exp", "grid_sample", "polygamma")
NEED_FINITE_INPUTS += ("fractional_max", "zeta", "polynomial", "igamma", "histogram", "histc")
SPECIAL_VALUES = (0.0, -0.0, float("inf"), float("-inf"), float("nan"), 1e-40, 1.0, -1.0)
MOST_CANDIDATES = 60


def as_given(tensor: Tensor) -> Tensor:
    if 0 in tensor.stride():
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


def non_contiguous(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(*tensor.shape, 2)[..., 1].copy_(tensor)


def permuted(tensor: Tensor) -> Tensor:
    dims = list(range(tensor.dim()))
    order = [0, *dims[2:], 1] if len(dims) > 3 else dims[::-1]
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def with_special_values(tensor: Tensor) -> Tensor:
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    if tensor.is_floating_point():
        places = torch.randperm(tensor.numel())[: min(len(SPECIAL_VALUES), tensor.numel() // 2)]
        chosen = torch.tensor(SPECIAL_VALUES)[torch.randperm(len(SPECIAL_VALUES))]
        tensor.view(-1)[places] = chosen[: len(places)].to(tensor.dtype)
    return tensor


@dataclass(frozen=True)
class Sample:
    index: int
    arguments: Any
    prepare: Callable[[Tensor], Tensor]

    def fresh(self) -> Any:
        def copy(tensor: Tensor) -> Tensor:
            if tensor.layout != torch.strided:
                return tensor
            return self.prepare(tensor.detach()).detach().requires_grad_(tensor.requires_grad)

        return tree_map_only(Tensor, copy, self.arguments)


def samples_of(op: Any, dtype: torch.dtype, options: argparse.Namespace) -> list[Sample]:
    torch.manual_seed(options.seed)
    gradients = options.gradients and dtype in op.supported_backward_dtypes("cpu")
    given = op.sample_inputs("cpu", dtype, requires_grad=gradients and op.supports_autograd)
    candidates = list(enumerate(itertools.islice(given, MOST_CANDIDATES)))
    random.Random(f"{options.seed} {op.name}").shuffle(candidates)
    preparations = [as_given, permuted, non_contiguous, with_special_values]
    if any(word in op.name for word in NEED_FINITE_INPUTS):
        preparations.pop()
    if "as_strided" in op.name:  # These read memory outside their operand.
        preparations = [lambda tensor: tensor]
    pairs = zip(itertools.cycle(candidates), itertools.cycle(preparations))
    return [
        Sample(index, ((sample.input, *sample.args), sample.kwargs), prepare)
        for (index, sample), prepare in itertools.islice(pairs, options.samples)
    ]


def builder(op: Any, samples: Sequence[Sample]) -> Any:
    operator = op.op

    def program(first: Any, *others: Any) -> list[Any]:
        result = operator(*first[0], **first[1])  # A graph may break here, but not in a loop.
        return [result, *[operator(*args, **kwargs) for args, kwargs in others]]

    return lambda: (program, tuple(sample.fresh() for sample in samples))


def eager_repeats_itself(build: Any) -> bool:
    """Some kernels depend on the alignment of their operands, or leave padding unwritten."""
    runs = [dict(observe(build, lambda function: function, random_gradient)) for _ in range(8)]
    return not any(first_difference(runs[0], run) for run in runs[1:])


def sweep_operator(
    op: Any, dtype: torch.dtype, options: argparse.Namespace
) -> tuple[str, list[str]]:
    """How the operator ran, and its differences."""

    def judge(samples: Sequence[Sample]) -> Outcome:
        dynamic = True if options.dynamic else None
        return compare(builder(op, samples), kernels=options.kernels, dynamic=dynamic)

    samples = samples_of(op, dtype, options)
    # One graph for all the samples costs one C++ build.
    outcomes = [judge(samples)]
    differences = []
    if outcomes[0].difference or outcomes[0].eager_raised or not outcomes[0].decisions:
        alone = [judge([sample]) for sample in samples]
        for sample, outcome in zip(samples, alone, strict=True):
            if outcome.difference and eager_repeats_itself(builder(op, [sample])):
                label = f"sample {sample.index} {sample.prepare.__name__}"
                differences.append(f"{label}: {outcome.difference}")
        only_together = outcomes[0].difference and not any(o.difference for o in alone)
        if only_together and eager_repeats_itself(builder(op, samples)):
            differences.append(f"all samples: {outcomes[0].difference}")
        outcomes = alone
    heard = Outcome(None, [decision for o in outcomes for decision in o.decisions], False)
    reason = f" ({heard.eager_graphs[0].reason.detail})" if heard.eager_graphs else ""
    return heard.how_it_ran + reason, differences


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--gradients", action="store_true", help="compare gradients too")
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    parser.add_argument(
        "--no-kernels", dest="kernels", action="store_false", help="test capture alone"
    )
    parser.add_argument("--samples", type=int, default=8, help="per operator (default 8)")
    parser.add_argument("--part", default="1/1", help="2/3 is every third operator from the second")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-k", nargs="+", default=[""], help="only names that contain one of these")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    from torch.testing._internal import common_methods_invocations as database

    # Random operators come wrapped in a call that reseeds, which would keep them out of the graph.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    part, parts = map(int, options.part.split("/"))
    jobs = [
        (op, getattr(torch, dtype))
        for dtype in options.dtype
        for op in database.op_db[part - 1 :: parts]
        if getattr(torch, dtype) in op.supported_dtypes("cpu")
        and any(word in op.full_name for word in options.k)
        and not op.name.startswith(UNINITIALISED)
    ]
    counts: Counter[str] = Counter()
    for number, (op, dtype) in enumerate(jobs, 1):
        print(f"[{number}/{len(jobs)}] {op.full_name} {dtype}", end=" ", flush=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            how, differences = sweep_operator(op, dtype, options)
        print(f"ran {how}", *(f"\n  DIFFERS {op.full_name} {d}" for d in differences), flush=True)
        counts[how.partition(" (")[0]] += 1
        counts["differ"] += bool(differences)
    differ = counts.pop("differ", 0)
    ways = ", ".join(f"{count} ran {how}" for how, count in counts.most_common())
    print(f"{differ} of {len(jobs)} operators differ (seed {options.seed}); {ways}")
    return 1 if differ or not jobs else 0


if __name__ == "__main__":
    sys.exit(main())
