"""Where traced torch code would behave otherwise than eager torch code."""

from inductor_safe.dynamo.torch_semantics import (  # noqa: F401
    custom_functions,
    exceptions,
    optimizers,
    overrides,
    quantized,
    questions,
    refusals,
    regions,
    replay,
    rewrites,
    tensor_objects,
    warning_calls,
)
