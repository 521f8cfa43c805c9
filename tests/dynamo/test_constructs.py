"""Every entry of the table mends what its probe shows. The table goes on whole or not at all."""

import inspect
import types
import warnings

import pytest
import torch

from inductor_safe import LimitWarning
from inductor_safe.decisions import listening
from inductor_safe.dynamo import CONSTRUCTS, patching
from inductor_safe.dynamo.construct import Remedy
from inductor_safe.dynamo.gate import calls
from inductor_safe.errors import UnsupportedTorchError
from tools.comparison import without_kernels

# Torch turns the validation off only once in a process.
NEEDS_A_NEW_PROCESS = {"validation_of_distributions"}
MAKE_NO_GRAPH = {"code_of_other_backends", "compiled_methods"}


@pytest.mark.parametrize("entry", CONSTRUCTS, ids=lambda entry: entry.name)
def test_an_entry_mends_the_fault_that_its_probe_shows(entry, caplog):
    with warnings.catch_warnings(), listening() as heard:
        warnings.simplefilter("error", LimitWarning)
        assert not entry.differs(without_kernels)
    assert heard or entry.remedy is Remedy.BREAK or entry.name in MAKE_NO_GRAPH
    assert not [message for message in caplog.messages if "Dynamo failed" in message]
    # This also shows that other backends see Dynamo as it ships. Later releases mend some faults.
    if torch.__version__ < "2.14" and entry.name not in NEEDS_A_NEW_PROCESS:
        assert entry.is_in_this_torch()


@pytest.mark.quick
def test_every_action_takes_all_the_arguments_of_its_target():
    """One that did not would turn a rare path of Dynamo's into a graph break or an error."""
    misfits = []
    for entry, patch in ((each, patch) for each in CONSTRUCTS for patch in each.patches):
        if patch.when in ("once", "needs") or patch.owner is patching.HANDLERS:
            continue
        target = getattr(patch.owner, patching._spelling(entry.name, patch))
        parameters = inspect.signature(target).parameters.values()
        count = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        named = {p.name: None for p in parameters if p.kind is p.KEYWORD_ONLY}
        try:
            inspect.signature(patch.action).bind(*range(count + (patch.when != "before")), **named)
        except TypeError as error:
            is_open = any(p.kind is p.VAR_POSITIONAL for p in parameters)
            misfits += [] if is_open else [(entry.name, patch.name, str(error))]
    assert not misfits


@pytest.mark.quick
def test_one_missing_target_stops_every_patch():
    owner = types.ModuleType("owner")
    owner.present = len
    patches = [(name, patching.before(owner, name, print)) for name in ("present", "absent")]
    with pytest.raises(UnsupportedTorchError, match="absent needs absent"):
        patching.install(patches)
    assert owner.present is len


@pytest.mark.parametrize("backend", [without_kernels, "eager"])
def test_a_function_that_is_disabled_without_its_callees_stays_uncompiled(backend):
    asks = torch.compiler.disable(lambda x: x + 1, recursive=False)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert torch.compile(lambda x: asks(x), backend=backend)(torch.zeros(1)).item() == 1
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


@pytest.mark.parametrize("error", [KeyError, NotImplementedError])
def test_a_crash_in_a_patch_is_never_taken_for_a_graph_break(error, monkeypatch):
    crash = eval(
        compile(f"lambda *_: (_ for _ in ()).throw({error.__name__})", calls.__file__, "eval")
    )
    monkeypatch.setattr(calls, "_callee", crash)
    with pytest.raises(error):
        torch.compile(lambda x: x.sin(), backend="inductor_safe")(torch.ones(2))
    lenient = torch.compile(
        lambda x: x.abs(), backend="inductor_safe", options={"on_mismatch": "fallback"}
    )
    with pytest.warns(RuntimeWarning, match=error.__name__):
        assert lenient(-torch.ones(())) == 1
