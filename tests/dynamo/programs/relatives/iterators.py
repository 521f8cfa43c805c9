"""Generators and iterators."""

# ruff: noqa: E501

PROGRAMS = {
    "range_spread_into_a_call": """
        def gather(*given, last=0): return given, last
        args = (range(2, 9, 3), 2)
        def f(x, given, n):
            y = x.view(1, 2, 3).permute(*range(3)[::-1])
            return y + 1, gather(*given), gather(*range(n), last=1), gather(*range(len(x)))
        def change(): globals()['args'] = (range(0), 4)""",
    "counter": """
        c = itertools.count(1)
        f = lambda x: x * next(c)""",
    "cycle": """
        c = itertools.cycle([1, 2, 3])
        f = lambda x: x * next(c)""",
    "tuple_iterator": """
        c = iter(tuple(range(9)))
        f = lambda x: x * next(c)""",
    "range_iterator": """
        c = iter(range(9))
        f = lambda x: x * next(c)""",
    "list_iterator": """
        c = iter(list(range(9)))
        f = lambda x: x * next(c)""",
    "returned_iterator": """
        def f(x):
            items = [x + 1]
            return items, iter(items)
        finish = lambda y: (y[0].append(1), list(y[1]))""",
    "returned_expression": """
        f = lambda x: (x + 1, (log.append(n) for n in (1, 2)))
        finish = lambda y: (len(log), next(y[1]))""",
    "generator_in_with": """
        def g(x):
            with torch.no_grad():
                yield x * 2
                yield x
        x.requires_grad_()
        f = lambda x: next(g(x)) + x
        finish = lambda y: (y.requires_grad, torch.is_grad_enabled())""",
    "generator_left_by_break": """
        def g():
            try: yield 1; yield 2
            finally: log.append('closed')
        def f(x):
            for n in g(): break
            return x * len(log)""",
    "list_grows_while_read": """
        def f(x):
            items = [x]
            for item in items:
                if len(items) < 3: items.append(item + 1)
            return sum(items)""",
    "dict_changes_while_read": """
        def f(x):
            d = {'a': 1, 'b': 2}
            for key, value in d.items():
                d['b'] = 7
                x = x * value
            return x""",
    "reversed_resumed": """
        def f(x):
            it = reversed([x, x + 2, x + 5])
            return next(it) - next(iter(it))""",
    "reversed_sees_writes": """
        def f(x):
            a = [1, 2, 3]
            for n in reversed(a):
                a[0] = 7
                x = x * n
            return x""",
    "given_iterator_drained": """
        def change(): globals()['it'] = iter((1, 2, 3))
        change()
        f = lambda x: x + len([*it]) + len(tuple(it))""",
    "group_is_stale": """
        f = lambda x: x * sum(len(list(g)) for _, g in list(itertools.groupby([1, 1, 2])))""",
    "group_is_lazy": """
        def f(x):
            next(itertools.groupby([1, 1, 2, 3], key=lambda n: log.append(n)  or n))
            return x * len(log)""",
    "returned_map_sees_writes": """
        a = [1]
        f = lambda x: (x + 1, map(abs, a), zip(a, a))
        finish = lambda y: (a.append(2), list(y[1]), list(y[2]))""",
    "loop_with_break_and_growth": """
        def f(x):
            a = [1, 2]
            it = zip(a, range(9))
            next(it)
            torch._dynamo.graph_break()
            a.append(3)
            return x * len(list(it))""",
    "stop_inside_generator": """
        def g(): yield next(iter([]))
        def f(x):
            try: return x * len(list(g()))
            except RuntimeError: return x + 1""",
    "deque_changes_while_read": """
        def f(x):
            q = collections.deque([1, 2])
            try:
                for n in q:
                    if len(q) < 4: q.append(n)
            except RuntimeError: pass
            return x * len(q)""",
    "reversed_dict_sees_writes": """
        def f(x):
            d = {'a': 1, 'b': 2}
            for v in reversed(d.values()):
                d['a'] = 7
                x = x * v
            return x""",
    "cycle_of_generator": """
        f = lambda x: x * sum(itertools.islice(itertools.cycle(n for n in (1, 2)), 5))""",
    "pipeline_of_generators": """
        def source():
            try: yield 1; yield 2
            finally: log.append('source')
        def doubled(items):
            for n in items: yield n * 2
        def make(items): return doubled(items)
        f = lambda x: x * sum(make(source())) + len(log)""",
    "generator_dropped_by_generator": """
        def source():
            try: yield 1; yield 2
            finally: log.append('source')
        def first():
            yield next(source())
            yield len(log)
        f = lambda x: x * sum(first())""",
    "generator_resumed_by_callee": """
        def source():
            try: yield 1; yield 2; yield 3
            finally: log.append('source')
        def take(it): return next(it)
        def f(x):
            b = Box(it=source())
            return x * take(b.it) + take(b.it) + len(log)""",
    "generator_kept_in_closure": """
        def source():
            try: yield 1; yield 2; yield 3
            finally: log.append('source')
        def make():
            it = source()
            return lambda: next(it)
        def f(x):
            g = make()
            return x * g() + g() + len(log)""",
    "generator_kept_by_containers": """
        def source():
            try: yield 1; yield 2; yield 3
            finally: log.append('source')
        def f(x):
            d, p, e = {'a': source()}, functools.partial(next, source()), enumerate(source())
            s = source().__next__
            n = next(d['a']) + p() + next(e)[1] + s()
            return x * n + next(d['a']) + p() + next(e)[1] + s() + len(log)""",
    "generator_kept_in_global": """
        def source():
            try: yield 1; yield 2; yield 3
            finally: log.append('source')
        def start():
            global it
            it = source()
            return next(it)
        f = lambda x: x * start() + next(it)
        tidy = lambda: it.close()""",
    "nested_context_managers": """
        @contextlib.contextmanager
        def inner():
            try: yield 2
            finally: log.append('inner')
        @contextlib.contextmanager
        def outer():
            with inner() as n: yield n + len(log)
        def f(x):
            with outer() as n, contextlib.ExitStack() as stack:
                x = x * n + stack.enter_context(inner())
                x = x + len(log)
            return x + len(log)""",
    "generator_searched_by_builtin": """
        def source():
            try: yield 1; yield 2; yield 3
            finally: log.append('source')
        f = lambda x: x * max(map(lambda n: n + len(log), source())) + len(list(zip(source(), source())))""",
    "returned_dict_iterator": """
        f = lambda x: (x + 1, iter({'a': 1, 'b': 2}.items()))
        finish = lambda y: (next(y[1]), next(y[1]))""",
    "lazy_map": """
        def f(x):
            m = map(log.append, (1, 2))
            return x * len(log), m
        finish = lambda y: (y[0], next(y[1]))""",
    "lazy_enumerate": """
        def f(x):
            e = enumerate(log.append(n) for n in (1, 2))
            next(e)
            return x * len(log)""",
    "lazy_islice": """
        def f(x):
            list(itertools.islice((log.append(n) for n in range(5)), 2))
            return x * len(log)""",
    "unread_generator_at_a_break": """
        def stream():
            try: yield 1
            finally: log.append('closed')
        def f(x):
            kept = stream()
            next(kept)
            torch._dynamo.graph_break()
            log.append('after')
            return x * 2""",
    "generator_replaced_after_a_break": """
        def stream():
            try: yield 1
            finally: log.append('closed')
        def f(x):
            kept = stream()
            next(kept)
            torch._dynamo.graph_break()
            kept = stream()
            log.append('after')
            return x * next(kept), list(kept)""",
    "generator_started_and_dropped_after_a_break": """
        def stream():
            try: yield 1
            finally: log.append('closed')
        def relay(): yield from stream()
        def f(x):
            kept = relay()
            torch._dynamo.graph_break()
            next(kept)
            del kept
            log.append('after')
            return x * 2""",
    "type_of_iterators": """
        f = lambda x: x + isinstance(enumerate([]), types.GeneratorType) + isinstance(operator.itemgetter(0), types.FunctionType) * 2""",
    "returned_reversed_size": """
        f = lambda x: (x + 1, reversed(x.shape))
        finish = lambda y: (type(y[1]).__name__, list(y[1]))""",
}
