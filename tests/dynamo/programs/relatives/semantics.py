"""Python's own semantics, and errors."""

PROGRAMS = {
    "list_added_in_place": """
        a = [1]
        b = Box(k=a)
        def f(x):
            b.k += [1]
            return x * len(a)""",
    "dict_view_is_live": """
        def f(x):
            d = {'a': 1}
            v = d.values()
            d['b'] = 2
            return x * sum(v)""",
    "returned_view": """
        d = {'a': 1}
        f = lambda x: (x + 1, d.keys())
        finish = lambda y: (d.setdefault(len(d), 1), list(y[1]))""",
    "equal_keys": "f = lambda x: x * len({1: 0, 1.0: 0, True: 0}) + list({1.0: 0, 1: 0})[0]",
    "stable_sort": """
        f = lambda x: x * sorted([(1, 2), (1, 3)], key=lambda p: p[0], reverse=True)[0][1]""",
    "float_sum": "f = lambda x: x.double() * sum([0.1] * 10) + math.fsum([0.1] * 10)",
    "late_binding": "f = lambda x: x * sum(g() for g in [lambda: i for i in range(3)])",
    "finally_returns": """
        def f(x):
            try: raise KeyError
            except KeyError: return x
            finally: return x * 2""",
    "single_dispatch": """
        g = functools.singledispatch(lambda v: 2)
        f = lambda x: x * g(1)
        change = lambda: g.register(int, lambda v: 3)""",
    "effects_in_order": """
        a = Box(k=0)
        class W:
            def __setattr__(self, n, v): log.append((n, a.k))
        w = W()
        def f(x):
            w.p = 1
            a.k += 1
            return x + 1""",
    "function_made_inside": """
        def f(x):
            def g(k=len(log)): return k
            g.tag = 1
            return x + 1, g
        finish = lambda y: (y[1](), y[1].tag, y[1].__name__)""",
    "exception_returned": """
        def f(x):
            try: raise KeyError(1) from ValueError(2)
            except KeyError as e: return x + 1, e
        finish = lambda y: repr((y[1], y[1].__cause__))""",
    "index_error_caught": """
        args = (torch.tensor([1]),)
        def f(x, at):
            y = x * 2 + 1
            try: return y[at]
            except IndexError: return y
        def change(): args[0].fill_(9)""",
    "error_suppressed": """
        def f(x):
            y = torch.outer(x, x) - 9
            with contextlib.suppress(RuntimeError): y = torch.linalg.cholesky(y)
            return y""",
    "error_after_effect": """
        def g(x):
            log.append(1)
            raise ValueError(len(log))
        def f(x):
            try: g(x)
            except ValueError as error: return x * error.args[0]""",
    "tuple_subclass_index": """
        class T(tuple):
            def __getitem__(self, i): return 5
        t = T((1, 2))
        def f(x):
            a, b = t
            return x * t[0] + a""",
    "outer_exception": """
        f = lambda x: x + (sys.exc_info()[0] is None)
        def call(run):
            try: raise KeyError
            except KeyError: return run(x)""",
    "locals_after_break": """
        def f(x):
            a = x + 1; b = 2
            torch._dynamo.graph_break()
            return a * 2, sorted(locals())""",
    "keyword_given_twice": """
        scale = lambda x, **given: x * given['gain']
        args = ({'shift': 1},)
        def f(x, more):
            try: return scale(x, gain=2, **more)
            except TypeError: return x
        def change(): globals()['args'] = ({'gain': 3},)""",
    "key_of_max_reads_state": """
        scores = {1: 1, 2: 2}
        def score(k): return scores[k]
        f = lambda x: x * max([1, 2], key=score)
        def change(): scores[1] = 9""",
    "subclass_of_dict_is_copied_unasked": """
        class Shifted(dict):
            def __getitem__(self, key): return super().__getitem__(key) + 1
        args = (Shifted(a=1),)
        f = lambda x, d: (x * dict(d)['a'] + 1, (lambda: {**d})())""",
    "subclass_of_ordered_dict_is_asked": """
        class Doubled(collections.OrderedDict):
            def __setitem__(self, key, value): super().__setitem__(key, value * 2)
        def f(x):
            d = Doubled(a=1); d.update(b=1); d.setdefault('c', 1)
            return x * sum(d.copy().values())""",
    "given_set_in_another_order": """
        args = (set([0, 8]),)
        f = lambda x, s: (x + 1, tuple(s))
        def change(): globals()['args'] = (set([8, 0]),)""",
    "default_factory_exchanged": """
        gains = collections.defaultdict(lambda: 1)
        def f(x): return x * (gains['a'] + gains.pop('a'))
        def change(): gains.default_factory = lambda: 2""",
    "subclass_of_list_with_its_own_loop": """
        class Sevens(list):
            def __iter__(self): return iter([7])
        args = (Sevens([1, 2]),)
        f = lambda x, items: (x + 1, [0] + items)""",
    "attributes_assigned_as_a_dict": """
        def f(x):
            a, b = Box(k=1), Box(); y = x + 1
            b.__dict__ = a.__dict__; b.k = 4
            return y * a.k""",
    "loop_that_only_a_check_ends": """
        def check(x):
            if x.sin().sum() < 0: raise OverflowError
        def f(x):
            try:
                while True: x = x + 1; check(x)
            except OverflowError: return x""",
    "set_updated_in_place": """
        state = Box(pruned={1, 2})
        seen = state.pruned
        def f(x):
            y = x + 1
            state.pruned -= {len(state.pruned)}
            return y * len(state.pruned)""",
    "slice_as_a_key": """
        class Table(dict):
            def __missing__(self, key): return 9
        table = Table(a=1)
        def f(x):
            try: return x * table[1:]
            except TypeError: return x + 1""",
    "range_spread": "f = lambda x: x.new_ones(*range(2, 4)) + x.sum()",
    "keys_spread_into_a_list": """
        gains = {2: 0}
        f = lambda x: x * sum([*gains])
        def change(): gains[5] = 0""",
    "list_put_into_itself": """
        items = [1]
        f = lambda x: (x + 1, items.append(items))[0]
        finish = lambda y: (y, items[-1] is items)""",
    "view_put_into_its_dict": """
        entries = {"a": 1}
        def f(x):
            entries[len(entries)] = entries.keys()
            return x + 1
        finish = lambda y: (y, len(entries[1]))""",
    "method_with_too_many_arguments": """
        seen = collections.OrderedDict(a=1, b=2)
        def f(x):
            try: seen.popitem(True, 1)
            except TypeError: return x + 1""",
    "frozen_set_keeps_its_order": """
        one, other = frozenset({1, 2}), {8, 0, 2}
        f = lambda x: (x + 1, one.symmetric_difference(other))
        finish = lambda y: list(y[1])""",
    "key_without_a_hash": """
        table = types.MappingProxyType({'a': 1})
        def f(x):
            try: return x * table.get([1], 2)
            except TypeError: return x + 1""",
    "error_of_a_partial_is_caught": """
        def f(x):
            try: return x + 1, functools.partial([x], 1)
            except TypeError: return x - 1""",
    "argument_given_twice": """
        def gather(first, **more): return more['first']
        def f(x):
            try: return x * gather(1, first=2)
            except TypeError: return x + 1""",
    "float_as_a_bound": """
        def f(x):
            try: return x * len(range(3)[1.0:])
            except TypeError: return x + 1""",
    "cast_gives_its_argument": """
        import typing
        sizes = [1, 2]
        f = lambda x: (x + 1, typing.cast(list, sizes))
        finish = lambda y: y[1] is sizes""",
    "numpy_key_stays_numpys": """
        import numpy as np
        seen, label = collections.defaultdict(list), np.int64(1)
        f = lambda x: (x + 1, seen[label])""",
    "variables_after_a_break": """
        def f(x):
            y = x + 1
            torch._dynamo.graph_break()
            return sorted(vars())""",
    "list_put_into_a_tuple_in_itself": """
        items = []
        f = lambda x: (x + 1, items.append((x * 2, items)))[0]
        finish = lambda y: (y, items[-1][1] is items)""",
    "initialiser_returns_a_value": """
        class Odd:
            def __init__(self): return 1
        def f(x):
            try: return x * (Odd() is None)
            except TypeError: return x + 1""",
    "missing_attribute_of_a_builtin_function": """
        def f(x):
            try: return x + 1, abs.inplace
            except AttributeError: return x - 1""",
    "set_meets_tensors": "f = lambda x: x + len({0, 8}.intersection([x[:1] * 0]))",
    "nan_added_to_a_defaultdict": """
        lists, nan = collections.defaultdict(list), float('nan')
        f = lambda x: (x + 1, lists[nan])
        finish = lambda y: len(lists)""",
    "sought_key_without_a_hash": """
        entries = collections.OrderedDict()
        def f(x):
            try: return x + (entries in {'a': x})
            except TypeError: return x - 1""",
    "size_repeated_by_a_tensor": """
        args = (torch.tensor(2),)
        f = lambda x, count: (x + 1, count * x.shape)
        finish = lambda y: repr(y[1])""",
    "returned_weak_reference": """
        import weakref
        box = Box()
        f = lambda x: (x + 1, weakref.ref(box))
        finish = lambda y: type(y[1]).__name__""",
}
