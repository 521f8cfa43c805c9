"""Modules and objects that are altered after the first call."""

from types import SimpleNamespace

import torch
from torch import nn

from tests.dynamo.programs.harness import scenario
from tests.regressions.harness import case


@scenario("pytorch#117758")
def test_hook_added_after_first_call_runs(wrap):
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Tanh()), torch.randn(3, 6)
    run = wrap(model)
    before = run(x)
    model[0].register_forward_hook(lambda module, args, output: output * 0.5)
    return before, run(x)


@scenario("pytorch#197859")
def test_instance_entry_hides_a_registered_submodule(wrap):
    model = nn.Module()
    model.head, x = nn.Linear(6, 2), torch.randn(3, 6)
    run = wrap(lambda x: model.head(x).tanh())
    before = run(x)
    vars(model)["head"] = nn.Linear(6, 2)  # a stand-in that stays out of state_dict()
    return before, run(x)


@case("pytorch#192905")
def test_region_inside_a_region_follows_each_blocks_setting():
    class Block(nn.Module):
        def __init__(self, gated):
            super().__init__()
            self.gated = gated

        @torch.compiler.nested_compile_region
        def activate(self, x):
            return x * x.sigmoid() if self.gated else x.relu()

        @torch.compiler.nested_compile_region
        def forward(self, x):
            return self.activate(x) - 0.5

    return nn.Sequential(Block(True), Block(False)), (torch.randn(9),)


@scenario()
def test_attribute_set_on_a_proxy_hides_the_forwarded_one(wrap):
    class Overrides:
        def __init__(self, defaults):
            self.defaults = defaults

        def __getattr__(self, name):
            return getattr(self.defaults, name)

    config, x = Overrides(SimpleNamespace(gain=2)), torch.randn(5)
    run = wrap(lambda x: x * config.gain)
    before = run(x)
    config.gain = 5
    return before, run(x)


@scenario()
def test_method_added_to_a_subclass_hides_the_inherited_one(wrap):
    class Base:
        def act(self, x):
            return x * 2

    class Child(Base):
        pass

    child, x = Child(), torch.randn(5)
    run = wrap(lambda x: child.act(x))
    before = run(x)
    Child.act = lambda self, x: x * 3
    return before, run(x)


context = None


@case("pytorch#191821")
def test_region_reads_a_global_that_is_rebound_between_its_calls():
    class Context:
        def __init__(self, skip):
            self.skip = skip

    @torch.compiler.nested_compile_region
    def block(x):
        return x.tanh() + context.skip

    def fn(x):
        global context
        for _ in range(3):
            context = Context(x * 2)
            x = block(x)
        context = None
        return x

    return fn, (torch.randn(9),)


@scenario()
def test_changes_deep_inside_a_large_model(wrap):
    """It has enough layers and classes for their guards to be checked as one."""

    def build():
        return nn.Sequential(*(nn.Sequential(kind(), nn.Tanh()) for kind in kinds))

    def doubled(module, args, output):
        return output * 2

    def own_hooks(layer):
        layer._forward_hooks = type(layer._forward_hooks)({0: doubled})

    kinds = [type(f"Layer{n}", (nn.Softsign,), {"__module__": __name__}) for n in range(9)]
    changes = [
        lambda model: model[4][1].register_forward_hook(doubled),
        lambda model: own_hooks(model[2][0]),
        lambda model: setattr(model[8][1], "forward", torch.cos),
        lambda model: model[3].__setitem__(1, other := nn.Tanh()) or own_hooks(other),
        lambda model: setattr(kinds[5], "forward", lambda self, x: x + 1),
    ]
    run, x, results = wrap(lambda model, x: model(x)), torch.randn(3), []
    for change in changes:
        model = build()
        results += [run(model, x), run(model, x)]
        change(model)
        results.append(run(model, x))
    return results
