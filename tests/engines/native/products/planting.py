"""Stands a recipe in for eager, so that a test does not depend on the CPU."""

from inductor_safe.engines.native.products import tuning
from inductor_safe.engines.native.products.problems import by_aten
from inductor_safe.engines.native.products.recipes import runner


def plant_eager(monkeypatch, problem, recipe):
    run = runner(problem, recipe)

    def planted(window, *given):
        result = run(*given, None)
        return by_aten(window, *given) if result is None else result

    monkeypatch.setattr(tuning, "by_aten", planted)
