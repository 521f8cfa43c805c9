"""Stands a recipe in for eager, so that a test does not depend on the CPU."""

import pytest
import torch

from inductor_safe.host.determinants import call_settings
from inductor_safe.kernels.families import FAMILIES
from inductor_safe.kernels.family import Recipe, Stage, as_tuple
from inductor_safe.kernels.launch import Runner
from inductor_safe.kernels.matmul.problem import MatMul
from inductor_safe.kernels.placement import Placement
from inductor_safe.kernels.registry import MICROKERNELS, microkernels

TERMS = 203
REFERENCES = {family: family.reference for family in FAMILIES}

needs_avx2 = pytest.mark.skipif(not microkernels("conv", torch.float32), reason="needs AVX2")


def linear(dtype=torch.float32, rows=5, columns=37, is_linear=True, terms=TERMS):
    left = Placement(dtype, (rows, terms), (terms, 1))
    right = Placement(dtype, (terms, columns), (1, terms) if is_linear else (columns, 1))
    return MatMul((left, right, Placement(dtype, (columns,), (1,))), None, True, call_settings())


def problem_of(family, *operands, options=None):
    placements = tuple(None if x is None else Placement.of(x) for x in operands)
    return family(placements, options, False, call_settings())


def recipe_for(problem, *stages):
    """A stage may be given as just an order."""
    name = {"matmul": "gemm", "conv": "conv_direct"}.get(problem.family)
    stages = tuple(x if isinstance(x, Stage) else Stage(name, x) for x in stages)
    given = [x and x.empty().zero_() for x in problem.operands]
    results = as_tuple(REFERENCES[type(problem)](problem.options, *given))
    return Recipe(tuple(map(Placement.of, results)), stages)


def run(problem, operands, *stages):
    return Runner(problem, recipe_for(problem, *stages))(operands)[0]


def plant_eager(monkeypatch, family, stages_for):
    """`stages_for` takes a problem."""

    def planted(options, *operands):
        problem = problem_of(family, *operands, options=options)
        return run(problem, operands, *stages_for(problem))

    monkeypatch.setattr(family, "reference", staticmethod(planted))


def is_confirmed(problem, order, kernel="gemm"):
    return problem.trial([]).confirm(MICROKERNELS[kernel], order, mend=False) is not None
