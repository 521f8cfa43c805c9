import pytest
import torch._inductor

from inductor_safe import settings
from inductor_safe.errors import SettingError

pytestmark = pytest.mark.quick


def test_defaults_and_an_empty_variable(monkeypatch):
    monkeypatch.delenv("INDUCTOR_SAFE_VERIFY")
    monkeypatch.setenv("INDUCTOR_SAFE_ON_MISMATCH", " ")
    assert settings.read() == settings.Settings("first", "fallback", "allow", "native", False, {})


def test_an_option_beats_its_variable_and_case_and_spaces_are_ignored(monkeypatch):
    monkeypatch.setenv("INDUCTOR_SAFE_VERIFY", " Order ")
    assert settings.read().verify == "order"
    assert settings.read(options={"verify": "ALWAYS "}).verify == "always"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (" ", None),
        *((t, True) for t in ("1", "True", "on", " YES")),
        *((t, False) for t in ("0", "false", "Off", "no")),
    ],
)
def test_the_switch(monkeypatch, text, value):
    monkeypatch.setenv("INDUCTOR_SAFE", text)
    assert settings.switch() is value


@pytest.mark.parametrize(
    ("variable", "valid"),
    [
        ("INDUCTOR_SAFE", "1, true, on, yes, 0, false, off, no"),
        ("INDUCTOR_SAFE_VERIFY", "first, order, always, off"),
        ("INDUCTOR_SAFE_ON_MISMATCH", "fallback, raise"),
    ],
)
def test_a_bad_variable_is_named_with_its_valid_values(monkeypatch, variable, valid):
    monkeypatch.setenv(variable, "maybe")
    with pytest.raises(SettingError, match=f"{variable}='maybe'.*{valid}"):
        settings.switch(), settings.read()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verify": True}, "verify=True.*first, order"),
        ({"verfy": "off"}, "unknown option 'verfy'.*did you mean 'verify'"),
        ({"use_fast_math": True}, "use_fast_math"),
        ({"fx-wrapper": True}, "fx_wrapper"),
        ({"cpp.enable_unsafe_math_opt_flag": True}, "unsafe_math"),
        ({"cpp.enable_floating_point_contract_flag": "fast"}, "contract"),
        ({"post_grad_custom_post_pass": print}, "post_grad_custom_post_pass"),
        ({"max_autotune": "yes"}, "max_autotune.*bool"),
        (["verify"], "must be a dict"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(SettingError, match=message):
        settings.read(options=options)


def test_harmless_options_pass_through():
    harmless = {"use_fast_math": False, "trace.enabled": False, "max_autotune": True}
    assert settings.read(options={**harmless, "verify": "off"}).inductor_options == harmless


def test_every_mode_is_accepted_and_changes_nothing():
    for mode in torch._inductor.list_mode_options():
        assert settings.read(mode) == settings.read()
    with pytest.raises(SettingError, match=r"mode='fastest'.*max-autotune"):
        settings.read("fastest")
