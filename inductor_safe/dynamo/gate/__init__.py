"""The gate: Python is traced only where it is listed as faithful. The rest runs in Python."""

from inductor_safe.dynamo.gate import (  # noqa: F401
    classes,
    conversions,
    generators,
    searches,
    sets,
    stand_ins,
    texts,
    values,
)
