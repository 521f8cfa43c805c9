"""Every setting, read from `torch.compile`'s arguments and the environment.

The switch reads this module during `import torch`, so torch is imported only inside functions.
"""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inductor_safe.errors import SettingError

SWITCH = "INDUCTOR_SAFE"
CACHE_LIMIT = "INDUCTOR_SAFE_CACHE_MIB"
_DEFAULT_CACHE_MIB = 2048

_BOOLEANS = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}

# Our own options and their values. The first value is the default.
CHOICES = {
    "verify": ("first", "order", "always", "off"),
    "on_mismatch": ("fallback", "raise"),
    "on_fallback": ("allow", "warn", "raise"),
    "engine": ("native", "inductor"),
}

# Inductor options that ask for other results than eager's when they are switched on.
_BREAKS_THE_PROMISE = {
    "freezing_discard_parameters": "it destroys the parameters",
    "efficient_conv_bn_eval_fx_passes": "it folds batch norm into convolutions",
    "enable_linear_binary_folding": "it folds arithmetic into weights",
    "fx_wrapper": "it runs Inductor's own kernels",
    "use_fast_math": "it lets the compiler change values",
    "cpp.enable_unsafe_math_opt_flag": "it lets the compiler change values",
    "cpp.enable_floating_point_contract_flag": "it lets the compiler skip roundings",
    "cpp.use_decompose_tanh": "it computes tanh by another formula",
    "cpp.inject_relu_bug_TESTING_ONLY": "it plants a fault",
    "cpp.inject_log1p_bug_TESTING_ONLY": "it plants a fault",
    "do_not_emit_runtime_assertions": "it drops errors that eager raises",
    "unsafe_skip_cache_dynamic_shape_guards": "it reuses code for sizes that it was not made for",
    **dict.fromkeys(
        (
            "pre_grad_custom_pass",
            "joint_custom_pre_pass",
            "joint_custom_post_pass",
            "post_grad_custom_pre_pass",
            "post_grad_custom_post_pass",
            "_pre_fusion_custom_pass",
            "_post_fusion_custom_pass",
            "pre_grad_fusion_options",
            "post_grad_fusion_options",
        ),
        "it rewrites the graph in ways that are not known to be exact",
    ),
}


@dataclass(frozen=True)
class Settings:
    verify: str
    on_mismatch: str
    on_fallback: str
    engine: str
    freezing: bool
    inductor_options: Mapping[str, Any]


def switch() -> bool | None:
    """INDUCTOR_SAFE, or None where it is unset."""
    text = os.environ.get(SWITCH, "").strip()
    if not text:
        return None
    if text.lower() not in _BOOLEANS:
        raise SettingError(f"{SWITCH}={text!r} is not valid; use one of: {', '.join(_BOOLEANS)}")
    return _BOOLEANS[text.lower()]


def switched_off() -> bool:
    """Never raises: a bad value is reported by the compilation that follows."""
    return _BOOLEANS.get(os.environ.get(SWITCH, "").strip().lower()) is False


def cache_limit() -> int:
    """In bytes."""
    text = os.environ.get(CACHE_LIMIT, "").strip() or str(_DEFAULT_CACHE_MIB)
    if not (text.isdecimal() and int(text) > 0):
        raise SettingError(f"{CACHE_LIMIT}={text!r} is not valid; use a whole number above 0")
    return int(text) << 20


def read(mode: str | None = None, options: Mapping[str, Any] | None = None) -> Settings:
    """The settings of one compilation. A mode is checked and then has no effect."""
    _check_mode(mode)
    cache_limit()
    named = _with_underscores(options)
    passed_on = inductor_options(options)
    for name, value in passed_on.items():
        _check_inductor_option(name, value)
    # Ours promises that weights stay as they are. Inductor's would fold them into each other.
    freezing = passed_on.pop("freezing", False)
    choices = {name: _choice(name, named) for name in CHOICES}
    if passed_on.get("cpp_wrapper"):
        if choices["engine"] != "inductor" and "engine" in named:
            raise SettingError(
                f"the option cpp_wrapper=True needs the engine 'inductor', not {named['engine']!r}"
            )
        choices["engine"] = "inductor"
    return Settings(**choices, freezing=freezing, inductor_options=passed_on)


def inductor_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """`options` without our own."""
    return {k: v for k, v in _with_underscores(options).items() if k not in CHOICES}


def _with_underscores(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise SettingError(f"options must be a dict, not {type(options).__name__}")
    return {str(name).replace("-", "_"): value for name, value in (options or {}).items()}


def _choice(name: str, options: Mapping[str, Any]) -> str:
    valid = CHOICES[name]
    if name in options:
        origin, value = f"the option {name}", options[name]
    else:
        origin = f"{SWITCH}_{name.upper()}"
        value = os.environ.get(origin, "").strip() or valid[0]
    if isinstance(value, str) and value.strip().lower() in valid:
        return value.strip().lower()
    raise SettingError(f"{origin}={value!r} is not valid; use one of: {', '.join(valid)}")


def _check_mode(mode: str | None) -> None:
    if mode is None:
        return
    from inductor_safe.compat.stock import list_mode_options

    if mode not in (modes := list(list_mode_options())):
        raise SettingError(f"mode={mode!r} is not valid; use one of: {', '.join(modes)}")


def _check_inductor_option(name: str, value: Any) -> None:
    from inductor_safe.compat.stock import inductor_config, list_options

    if name not in (known := list_options()):
        close = difflib.get_close_matches(name, [*CHOICES, *known], n=1)
        raise SettingError(
            f"unknown option {name!r}{f' (did you mean {close[0]!r}?)' if close else ''}; use "
            f"{', '.join(CHOICES)}, or a name from torch._inductor.list_options()"
        )
    # The contraction flag is a string in some versions of torch.
    if name in _BREAKS_THE_PROMISE and value and value != "off":
        raise SettingError(
            f"the option {name}={value!r} cannot give eager's bits: {_BREAKS_THE_PROMISE[name]}. "
            'Remove it, or use backend="inductor" with INDUCTOR_SAFE unset.'
        )
    expected = inductor_config.get_type(name)  # type: ignore[attr-defined]
    if expected in (bool, int, str) and not isinstance(value, expected):
        raise SettingError(f"the option {name}={value!r} must be of type {expected.__name__}")
