"""State that is read once: hooks, attributes, code and settings."""

PROGRAMS = {
    "pre_hook": """
        m = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        f = lambda x: m(x)
        change = lambda: m[0].register_forward_pre_hook(lambda m, a: (a[0] * 2,))""",
    "removed_hook": """
        m = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        f = lambda x: m(x)
        change = m[1].register_forward_hook(lambda m, a, y: y * 2).remove""",
    "second_hook": """
        m = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        f = lambda x: m(x)
        change = lambda: m[1].register_forward_hook(lambda m, a, y: y * 2)
        change()""",
    "global_hook": """
        m = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        f = lambda x: m(x)
        def change():
            global tidy
            tidy = nn.modules.module.register_module_forward_hook(lambda m, a, y: y * 2).remove""",
    "backward_hook": """
        m = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        f = lambda x: m(x + 1) * 2
        x.requires_grad_()
        finish = lambda y: torch.autograd.grad(y.sum(), x)
        change = lambda: m[1].register_full_backward_hook(lambda m, i, o: (i[0] * 3,))""",
    "forward_on_instance": """
        m = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        f = lambda x: m(x)
        def change(): m[1].forward = torch.sin""",
    "parametrization": """
        m = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        f = lambda x: m(x)
        change = lambda: nn.utils.parametrizations.weight_norm(m[0])""",
    "parameter_hidden": """
        m = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        f = lambda x: m(x)
        def change(): vars(m[0])['bias'] = torch.ones(6)""",
    "property_hides_submodule": """
        class M(nn.Module): pass
        m = M(); m.act = nn.Tanh()
        f = lambda x: m.act(x)
        def change(): M.act = property(lambda self: torch.sin)""",
    "getattr_default": """
        b = Box()
        f = lambda x: x * getattr(b, 'k', 2)
        def change(): b.k = 5""",
    "caught_attribute_error": """
        b = Box()
        def f(x):
            try: return x * b.k
            except AttributeError: return x + 1
        def change(): Box.k = 5""",
    "method_of_made_object": """
        class A:
            def g(self, x): return x * 2
        f = lambda x: A().g(x)
        def change(): A.g = lambda self, x: x * 3""",
    "defaults_of_made_object": """
        class A:
            def __init__(self, k=2): self.k = k
        f = lambda x: x * A().k
        def change(): A.__init__.__defaults__ = (4,)""",
    "code_of_property": """
        class A:
            k = property(lambda self: 2)
            s = staticmethod(lambda: 3)
        a = A()
        f = lambda x: x * a.k + a.s()
        def change(): A.k.fget.__code__ = (lambda self: 9).__code__""",
    "builtin_hidden": """
        f = lambda x: x * abs(-2)
        def change(): globals()['abs'] = lambda n: 7""",
    "function_attribute": """
        def g(): pass
        f = lambda x: x * getattr(g, 'k', 2)
        def change(): g.k = 3""",
    "environment_membership": """
        f = lambda x: x + ('PROGRAM_FLAG' in os.environ)
        def change(): os.environ['PROGRAM_FLAG'] = '1'
        tidy = lambda: os.environ.pop('PROGRAM_FLAG')""",
    "context_variable": """
        v = contextvars.ContextVar('v', default=2)
        f = lambda x: x * v.get() + v.get(7)
        change = lambda: v.set(3)""",
    "context_variable_stays_set": """
        v = contextvars.ContextVar('v', default=2)
        def f(x):
            v.set(v.get() + 1)
            return x * v.get()""",
    "same_code_other_globals": """
        spaces = [{'k': k, '__builtins__': __builtins__} for k in (2, 3)]
        code = (lambda x: x * k).__code__
        g = types.FunctionType(code, spaces[0])
        f = lambda x: g(x)
        def change(): globals()['g'] = types.FunctionType(code, spaces[1])""",
    "dict_order": """
        d = {'a': 1, 'b': 2}
        f = lambda x: x * list(d.values())[0]
        def change(): d['a'] = d.pop('a')""",
    "dict_length": """
        d = {'a': 1}
        f = lambda x: x * len(d) + bool(d)
        def change(): d['b'] = 1""",
    "instance_dict_length": """
        b = Box(a=1)
        f = lambda x: x * len(vars(b))
        def change(): b.c = 1""",
    "thread_count": """
        n = torch.get_num_threads()
        f = lambda x: x * torch.get_num_threads()
        change, tidy = lambda: torch.set_num_threads(n + 1), lambda: torch.set_num_threads(n)""",
    "constant_result": """
        d = {'k': 2}
        g = torch.compiler.assume_constant_result(lambda: d['k'])
        f = lambda x: x * g()
        def change(): d['k'] = 3""",
    "tensor_attribute": """
        f = lambda x: x * getattr(x, 'k', 2)
        def change(): x.k = 3""",
    "tensor_method_replaced": """
        torch.Tensor.twice = lambda t: t * 2
        f = lambda x: (x + 1).twice()
        def change(): torch.Tensor.twice = lambda t: t * 3
        tidy = lambda: delattr(torch.Tensor, 'twice')""",
    "deleted_attribute": """
        b = Box()
        Box.k = 1
        def f(x):
            b.k = 5
            del b.k
            return x * b.k""",
    "enum_member": """
        E = enum.Enum('E', 'a b')
        args = (E.a,)
        f = lambda x, e: x * e.value
        def change(): globals()['args'] = (E.b,)""",
    "partial_keywords": """
        g = functools.partial(torch.add, alpha=2)
        f = lambda x: g(x, x)
        def change(): g.keywords['alpha'] = 3""",
    "bound_method_exchanged": """
        class A:
            def a(self): return 2
            def b(self): return 3
        o = A(); g = o.a
        f = lambda x: x * g()
        def change(): globals()['g'] = o.b""",
    "bound_tensor_method": """
        g = torch.ones(6).mul
        f = lambda x: g(x) + 1
        def change(): globals()['g'] = torch.ones(6).add""",
    "operator_getter": """
        g = operator.itemgetter(0)
        f = lambda x: x * g((2, 3))
        def change(): globals()['g'] = operator.itemgetter(1)""",
    "thread_local": """
        import threading
        t = threading.local()
        f = lambda x: x * getattr(t, 'k', 2)
        def change(): t.k = 3""",
    "weak_reference": """
        import weakref
        b = Box()
        r = weakref.ref(b)
        f = lambda x: x * (2 if r() else 3)
        def change(): del globals()['b']""",
    "torch_forward_replaced": """
        m = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        f, old = lambda x: m(x), nn.Tanh.forward
        def change(): nn.Tanh.forward = lambda self, x: x * 2
        def tidy(): nn.Tanh.forward = old""",
    "hook_put_first": """
        m = nn.Tanh()
        m.register_forward_hook(lambda m, a, y: y * 2)
        h = m.register_forward_hook(lambda m, a, y: y + 2)
        f = lambda x: m(x)
        change = lambda: m._forward_hooks.move_to_end(h.id, last=False)""",
    "hook_on_module_made_inside": """
        f = lambda x: nn.Tanh()(x)
        def change():
            global tidy
            tidy = nn.modules.module.register_module_forward_hook(lambda m, a, y: y * 2).remove""",
    "weights_tied": """
        m = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
        f = lambda x: x + sum(p.sum() for p in m.parameters())
        def change(): m[1].weight = m[0].weight""",
    "layers_shared": """
        m = nn.Sequential(nn.Tanh(), nn.Tanh())
        f = lambda x: x + len(list(m.children()))
        def change(): m[1] = m[0]""",
    "imported_module_exchanged": """
        def change():
            sys.modules['relative'] = own = types.ModuleType('relative')
            own.k = len(log); log.append(1)
        change()
        def f(x):
            import relative
            return x * relative.k
        tidy = lambda: sys.modules.pop('relative')""",
    "dict_as_keywords": """
        d = {'a': 1, 'b': 2}
        g = lambda **k: list(k.values())[0]
        f = lambda x: x * g(**d)
        def change(): d['a'] = d.pop('a')""",
    "partial_keyword_order": """
        g = functools.partial(lambda **k: list(k.values())[0], a=1, b=2)
        f = lambda x: x * g()
        def change(): g.keywords['a'] = g.keywords.pop('a')""",
    "recursion_limit": """
        n = sys.getrecursionlimit()
        f = lambda x: x * (sys.getrecursionlimit() - n)
        change, tidy = lambda: sys.setrecursionlimit(n + 1), lambda: sys.setrecursionlimit(n)""",
    "hook_on_inner_compiled_layer": """
        m = torch.compile(nn.Tanh(), backend='eager')
        m.register_forward_hook(lambda m, a, y: y * 2)
        f = lambda x: m(x) + 1""",
    "deleted_attribute_appears": """
        b = Box()
        def f(x):
            try: del b.k
            except AttributeError: x = x - 1
            return x * 2
        def change(): b.k = 7""",
    "deleted_attribute_is_gone": """
        b, Box.k = Box(k=1), 2
        def f(x):
            try: del b.k
            except AttributeError: x = x - 1
            return x * 2""",
    "ordered_dict_moved_and_written": """
        d = collections.OrderedDict(a=1, b=2, c=0)
        def f(x):
            d['c'] = 3
            return x * 2
        finish = lambda y: (y, list(d))
        def change(): d.move_to_end('a')""",
    "ordered_dict_subclass_moved": """
        class Gains(collections.OrderedDict): pass
        d = Gains(a=2, b=3)
        f = lambda x: x * list(d.values())[0]
        def change(): d.move_to_end('a')""",
    "autocast_type_read": """
        f = lambda x: x.to(torch.get_autocast_dtype('cpu')) * 3
        change = lambda: torch.set_autocast_dtype('cpu', torch.float16)
        tidy = lambda: torch.set_autocast_dtype('cpu', torch.bfloat16)""",
    "tuple_of_constants_in_layer": """
        m = type("M", (nn.Module,), {"__module__": "own"})(); m.k = (1, 2)
        f = lambda x: x.long() * m.k[0]
        def change(): m.k = (1.0, 2)""",
    "attribute_of_a_looked_up_member": """
        Mode = enum.Enum('Mode', 'A B'); Mode.A.gain = 2
        f = lambda x: x * Mode(1).gain
        def change(): Mode.A.gain = 3""",
    "subclass_of_thread_local": """
        import threading
        class Depth(threading.local): n = 0
        depth = Depth()
        def f(x):
            depth.n += 1
            return x * depth.n""",
}
