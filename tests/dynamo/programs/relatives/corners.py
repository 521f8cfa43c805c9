"""Programs that reach a patch which no commoner program needs."""

PROGRAMS = {
    "text_of_an_index_error": """
        args = ((1, 2),)
        def f(x, items):
            try: return x * items[5]
            except IndexError as error: return x + 1, str(error), error.args""",
    "missing_attribute_of_a_tuple": """
        def f(x):
            try: return x * (x, x).gain
            except AttributeError: return x + 1""",
    "dynamo_is_asked": "f = lambda x: x + torch.compiler.is_dynamo_compiling()",
    "assertion_after_a_lasting_write": """
        seen = torch.zeros(1 << 17)
        def f(x):
            seen.add_(1)
            assert (x * seen[0]).sum() < 0
            return x""",
    "length_after_a_view_in_place": """
        def f(x):
            y = x + 1
            y.unsqueeze_(0)
            return y * len(y)""",
    "attribute_after_an_operator_in_place": """
        def f(x):
            y = z = x + 1
            y.gain = 3
            y += 1
            return y * getattr(y, "gain", 1), y is z""",
    "attribute_after_a_method_in_place": """
        def f(x):
            y = x + 1
            y.gain = 3
            return y * getattr(y.add_(1), "gain", 1), y.mul_(2) is y""",
    "attribute_after_a_conversion_that_does_nothing": """
        def f(x):
            y = x + 1
            y.gain = 3
            return y * getattr(y.float(), "gain", 1)""",
    "attribute_of_a_class_between_super": """
        class A:
            gain = 2
        class B(A): pass
        class C(B):
            def of(self, x): return x * super().gain
        args = (C(),)
        f = lambda x, c: c.of(x)
        def change(): B.gain = 3""",
    "missing_attribute_of_a_module_appears": """
        options = types.ModuleType("options")
        def f(x):
            try: return x * options.gain
            except AttributeError: return x + 1
        def change(): options.gain = 3""",
    "missing_attribute_of_a_function_appears": """
        def options(): pass
        def f(x):
            try: return x * options.gain
            except AttributeError: return x + 1
        def change(): options.gain = 3""",
    "negative_base_in_a_graph_that_runs_eagerly": """
        gain = torch.ones(6, requires_grad=True)
        f = lambda x, out: out.copy_((-2) ** x.round() * gain)
        call = lambda run: run(x, torch.zeros(6))""",
}
