"""The gate: Python is traced only where it is listed as faithful. The rest runs in Python."""

from inductor_safe.dynamo.gate import (  # noqa: F401
    calls,
    errors,
    faithful,
    iterators,
    kinds,
    numpy_scalars,
    opcodes,
    sets,
    texts,
    values,
    writes,
)
