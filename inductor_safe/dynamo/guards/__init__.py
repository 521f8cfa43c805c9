"""Guards that Dynamo lacks, and the variants of a function that they pick between."""

from inductor_safe.dynamo.guards import (  # noqa: F401
    branches,
    classes,
    containers,
    dict_versions,
    identity,
    lookups,
    other_backends,
    python_numbers,
    stateful_objects,
    variants,
)
