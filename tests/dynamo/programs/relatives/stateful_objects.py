"""Containers, caches and sources of random numbers."""

PROGRAMS = {
    "shared_random": """
        random.seed(0)
        f = lambda x: x.double() * random.random()""",
    "reseeded_random": """
        def f(x):
            random.seed(3)
            return x * random.randint(1, 99)""",
    "random_choice": """
        r = random.Random(1)
        f = lambda x: x * r.choice([1, 2, 3]) + r.gauss(0, 1)""",
    "cached_constant": """
        k = 2
        g = functools.cache(lambda: k)
        f = lambda x: x * g()
        def change(): globals()['k'] = 3""",
    "cleared_cache": """
        k = 2
        g = functools.cache(lambda: k)
        f = lambda x: x * g()
        def change(): globals()['k'] = 3; g.cache_clear()""",
    "cached_list": """
        g = functools.cache(lambda: [])
        def f(x):
            g().append(1)
            return x * len(g())""",
    "cached_method": """
        class A:
            @functools.cache
            def noise(self): return torch.randn(6)
            @functools.cached_property
            def more(self): return torch.randn(6)
        a = A()
        f = lambda x: x * a.noise() + a.more""",
    "reinserted_key": """
        d = {'a': 1, 'b': 2}
        seen = [d.keys()]
        def f(x):
            k = next(iter(d))
            d[k] = d.pop(k)
            return x * d[k]""",
    "oldest_popped": """
        d = collections.OrderedDict.fromkeys('abcdef', 2)
        seen = [d]
        f = lambda x: x * d.popitem(last=False)[1]""",
    "bounded_deque": """
        q = collections.deque([1], maxlen=2)
        seen = [q]
        def f(x):
            q.append(len(q))
            return x * sum(q)""",
    "rotated_deque": """
        q = collections.deque([1, 2, 3])
        def f(x):
            q.rotate()
            return x * q[0]""",
    "default_dict": """
        d = collections.defaultdict(int)
        seen = [d]
        def f(x):
            d[len(d)] += 1
            return x * len(d)""",
    "set_order": "f = lambda x: (x + 1)[[n for n in {5, 1, 3}]]",
    "set_pop": "f = lambda x: x * set([5, 1, 3]).pop()",
    "set_written": """
        s = {1}
        seen = [s]
        def f(x):
            s.add(len(s) + 1)
            s.discard(1)
            return x * len(s)""",
    "set_subclass": """
        class S(set): pass
        s = S()
        def f(x):
            s.add(len(s))
            return x * len(s)""",
    "mutable_default": """
        def g(items=[]):
            items.append(1)
            return len(items)
        f = lambda x: x * g()""",
    "heap": """
        h = [3, 5]
        seen = [h]
        def f(x):
            heapq.heappush(h, 1)
            return x * h[-1]""",
    "bytearray": """
        b = bytearray(1)
        def f(x):
            b[0] += 1
            return x * b[0]""",
    "torch_generator": """
        g = torch.Generator().manual_seed(1)
        f = lambda x: x + torch.rand(6, generator=g) * (x + 1)""",
    "deque_of_no_length": "f = lambda x: x * len(collections.deque([1, 2], maxlen=0))",
    "deque_copied": """
        def f(x):
            q = collections.deque([1, 2], maxlen=2).copy()
            q.append(3)
            return x * len(q)""",
    "set_updated_in_place": """
        s = {1, 2, 3, 4}; seen = [s]
        def f(x):
            s.difference_update({len(s)})
            s.symmetric_difference_update({9})
            return x * len(s)""",
    "set_subclass_compared": """
        class S(set):
            def __iter__(self): return iter([99])
        args = {1, 2}, S({1, 2})
        f = lambda x, a, b: x + (a == b)""",
    "attribute_dict": """
        class D(dict):
            def __init__(self): self.__dict__ = self
        d = D(); d.k = 1
        def f(x):
            d.k += 1
            return x * d['k']""",
    "weak_reference_made_inside": """
        import weakref
        def f(x):
            r = weakref.ref(Box())
            return x + (r() is None)""",
}
