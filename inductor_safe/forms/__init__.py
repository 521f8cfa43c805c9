"""The allow-list: for each op that may be fused, when it applies and its arithmetic."""

from inductor_safe.forms import (  # noqa: F401  (importing a module enters its forms in the table)
    activations,
    arithmetic,
    batch_norms,
    comparisons,
    fills,
    gathers,
    gelus,
    images,
    losses,
    movement,
    norm_gradients,
    norms,
    reductions,
    scans,
    softmaxes,
    transcendentals,
    variances,
)
from inductor_safe.forms.table import BY_NAME, BY_OP, Access, Form

__all__ = ["BY_NAME", "BY_OP", "Access", "Form"]
