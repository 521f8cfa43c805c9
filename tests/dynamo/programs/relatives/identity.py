"""One object that is reached by two names."""

# ruff: noqa: E501

PROGRAMS = {
    "two_dicts": """
        args = {'k': 1}, {'k': 1}
        def f(x, a, b):
            a['k'] += 1
            return x * b['k']
        def change(): globals()['args'] = ({'k': 1},) * 2""",
    "global_and_argument": """
        shared = [1]
        args = (shared,)
        def f(x, a):
            a[0] = 5
            return x * shared[0]
        def change(): shared[0] = 1; globals()['args'] = ([1],)""",
    "object_as_key": """
        a, b = Box(), Box()
        f = lambda x: x * len({a: 1, b: 2}) + (a == b)
        def change(): globals()['b'] = a""",
    "functions_compared": """
        make = lambda: lambda: 1
        args = make(), make()
        f = lambda x, a, b: x + (a is b)
        def change(): globals()['args'] = (make(),) * 2""",
    "object_and_its_dict": """
        b = Box(k=1); d = vars(b)
        def f(x):
            d['k'] += 1
            return x * b.k""",
    "globals_as_a_dict": """
        k = 1
        def f(x):
            globals()['k'] += 1
            return x * k""",
    "modules_compared": """
        a, b = nn.Tanh(), nn.Tanh()
        f = lambda x: x + (a == b) + (a in [b])
        def change(): globals()['b'] = a""",
    "lists_by_operator_is": """
        a, b = [], []
        f = lambda x: x + operator.is_(a, b)
        def change(): globals()['b'] = a""",
    "dict_and_its_keys": """
        d = {}; keys = d.keys()
        def f(x):
            d[len(d)] = 1
            return x * len(keys)""",
    "result_of_in_place_is_self": """
        def f(x):
            y = x + 1
            z = y.add_(1)
            z.tag = 3
            return z * getattr(y, 'tag', 1) + (z is y)""",
    "copy_compared": """
        def f(x):
            a, t = [1], (1, [2])
            return x + (a[:] is a) + (list(a) is a) * 2 + (tuple(t) is t) * 4 + ([] is []) * 8 + (t[:] is t) * 16""",
    "two_instances_one_dict": """
        a, b = Box(k=1), Box()
        b.__dict__ = a.__dict__
        def f(x):
            a.k += 1
            return x * b.k""",
    "weights_untied": """
        m = nn.Sequential(nn.PReLU(), nn.PReLU()); m[1].weight = m[0].weight
        f = lambda x: m(x) + sum(m.parameters())
        def change(): m[1].weight = nn.Parameter(torch.ones(1))""",
    "weights_compared": """
        m = nn.Sequential(nn.PReLU(), nn.PReLU())
        f = lambda x: m(x) + (m[0].weight is m[1].weight)
        def change(): m[1].weight = m[0].weight""",
    "tied_gradient_set": """
        a, b = nn.Parameter(torch.ones(6)), nn.Parameter(torch.ones(6))
        def f(x):
            a.grad = x + 1
            return x * 2 if b.grad is None else b.grad * 1
        def change(): a.grad = None; globals()['b'] = a""",
    "constant_folded_list_shared": """
        a = [[1]]
        def f(x):
            b = sorted(a) + sum([a], []) + [max(a)]
            for item in b: item.append(1)
            return x * len(a[0])""",
    "one_tuple_by_two_names": """
        size = tuple([1, 2]); args = size, size
        f = lambda x, a, b: x + (a is b) + operator.is_not(a, b) * 2
        def change(): globals()['args'] = size, tuple([1, 2])""",
    "bound_methods_compared": """
        class A:
            def m(self): pass
        a = A(); args = (a.m,)
        f = lambda x, m: x + (m == a.m) + {a.m: 2}.get(m, 4)
        def change(): globals()['args'] = (A().m,)""",
    "weak_keys": """
        import weakref
        visits, first = weakref.WeakKeyDictionary(), Box(); args = (first,)
        def f(x, key):
            visits[key] = visits.get(key, 0) + 1
            return x * visits[key] * len(visits)
        def change(): globals()['args'] = (Box(),)""",
}
