"""The table. Each module holds one family, and each decorated probe in it is an entry."""

from inductor_safe.dynamo.constructs import (  # noqa: F401
    classes,
    containers,
    conversions,
    custom_functions,
    exceptions,
    generators,
    identity,
    lookups,
    optimizers,
    other_backends,
    python_numbers,
    questions,
    regions,
    rewrites,
    searches,
    stand_ins,
    stateful_objects,
    tensor_objects,
    texts,
)
