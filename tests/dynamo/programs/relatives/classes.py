"""Classes that change, and the less common parts of the object model."""

PROGRAMS = {
    "subclass_of_a_named_tuple_with_a_field_replaced": """
        class Spec(collections.namedtuple("Spec", "width stride")): pass
        args = (Spec(2, 1),)
        f = lambda x, spec: (x + 1, spec._replace(width=3))
        finish = lambda y: (y[0], list(y[1]))""",
    "finalizer_of_an_argument_of_a_compiled_method": """
        class Lease:
            def use(self, x): return x + 1
            def __del__(self): log.append("returned")
        def part(x): return Lease().use(x)
        f = lambda x: part(x) * len(log) + part(x) * len(log)""",
    "table_that_makes_layers": """
        class Table(collections.OrderedDict):
            def __getitem__(self, key): return super().__getitem__(key)()
        table = Table(learnt=nn.PReLU)
        f = lambda x: table["learnt"](x * 2)""",
    "text_of_a_subclass_in_a_list": """
        class Table(collections.OrderedDict):
            def __repr__(self): return "a table"
        tables = [Table(a=1)]
        f = lambda x: (x + 1, str(tables))""",
    "class_exchanged": """
        m = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        f = lambda x: m(x)
        def change(): m[1].__class__ = nn.Sigmoid""",
    "equal_class_constants": """
        class A: k = 2
        class B: k = 2
        a, b = A(), B()
        f = lambda x: x * a.k + b.k
        def change(): B.k = 7""",
    "method_of_base_class": """
        class A:
            def g(self, x): return x * 2
        class B(A):
            def g(self, x): return super().g(x) + 1
        b = B()
        f = lambda x: b.g(x)
        def change(): A.g = lambda self, x: x * 3""",
    "truth_added": """
        b = Box()
        f = lambda x: x + 1 if b else x * 2
        def change(): Box.__bool__ = lambda self: False""",
    "class_attribute_set_inside": """
        class A: n = 0
        a = A()
        def f(x):
            A.n += 1
            return x * a.n""",
    "class_in_closure": """
        class A: k = 2
        class B: k = 3
        def make(cls): return lambda: cls().k
        g = make(A)
        f = lambda x: x * g()
        def change(): globals()['g'] = make(B)""",
    "slots": """
        class S: __slots__ = ('k',)
        s = S()
        f = lambda x: x * getattr(s, 'k', 2)
        def change(): s.k = 4""",
    "in_place_operator_added": """
        class A:
            def __add__(self, n): return 2
        a = A()
        def f(x):
            b = a
            b += 1
            return x * b
        def change(): A.__iadd__ = lambda self, n: 5""",
    "contains_added": """
        class A:
            def __iter__(self): return iter([1])
        a = A()
        f = lambda x: x + (2 in a)
        def change(): A.__contains__ = lambda self, n: True""",
    "override_between_super": """
        class A:
            def g(self): return 2
        class B(A): pass
        class C(B):
            def g(self): return super().g()
        c = C()
        f = lambda x: x * c.g()
        def change(): B.g = lambda self: 5""",
    "metaclass_call": """
        class Once(type):
            def __call__(cls):
                log.append(1)
                return super().__call__()
        class A(metaclass=Once): k = 2
        f = lambda x: x * A().k""",
    "instance_check": """
        class Meta(type):
            def __instancecheck__(cls, value): return value.k > 2
        class A(metaclass=Meta): pass
        b = Box(k=2)
        f = lambda x: x + isinstance(b, A)
        def change(): b.k = 3""",
    "protocol_check": """
        import typing
        @typing.runtime_checkable
        class P(typing.Protocol):
            def go(self): ...
        b = Box()
        f = lambda x: x + isinstance(b, P)
        def change(): b.go = len""",
    "metaclass_attribute": """
        class Meta(type): k = 2
        class A(metaclass=Meta): pass
        f = lambda x: x * A.k
        def change(): Meta.k = 3""",
    "iteration_added": """
        class A:
            def __getitem__(self, i): return [1, 2][i]
        a = A()
        f = lambda x: x * sum(a)
        def change(): A.__iter__ = lambda self: iter([7])""",
    "hash_added": """
        class A:
            def __eq__(self, other): return True
            def __hash__(self): return 1
        a, b = A(), A()
        f = lambda x: x * len({a, b})""",
    "key_with_own_equality": """
        class K:
            def __init__(self, n): self.n = n
            def __eq__(self, other): return self.n == other.n
            def __hash__(self): return self.n
        d = {K(1): 2}
        f = lambda x: x * d.get(K(1), 5)""",
    "method_set_on_class_inside": """
        class A: g = staticmethod(lambda: 1)
        def f(x):
            n = len(log); log.append(1)
            A.g = lambda: n
            return x * A.g()""",
    "attribute_order": """
        b = Box(p=1, q=2)
        def f(x):
            del b.p
            b.p = 3
            return x + 1
        finish = lambda y: list(vars(b))""",
    "attribute_deleted_if_there": """
        b = Box()
        def f(x):
            b.k = 1
            del b.k
            return x + 1
        def change(): b.k = 2
        finish = lambda y: list(vars(b))""",
    "descriptor_counts": """
        class D:
            def __get__(self, owner, cls=None):
                log.append(1)
                return len(log)
        class A: k = D()
        a = A()
        f = lambda x: x * a.k + A.k""",
    "getattr_counts": """
        class A:
            def __getattr__(self, name):
                if name != 'k': raise AttributeError(name)
                log.append(name)
                return 2
        a = A()
        f = lambda x: x * a.k + hasattr(a, 'k')""",
    "copy_with_state": """
        class A:
            def __init__(self): self.k = 2
            def __getstate__(self): return {'k': 5}
        a = A()
        f = lambda x: x * copy.copy(a).k + copy.deepcopy(a).k""",
    "copy_of_list_subclass": """
        class L(list): pass
        a = L([1, 2])
        f = lambda x: x * len(copy.copy(a))""",
    "copied_object": """
        b = Box(k=[1])
        def f(x):
            c = copy.copy(b)
            c.k.append(1)
            return x * len(b.k)""",
    "deep_copy": """
        a = [1]
        d = [a, a]
        def f(x):
            c = copy.deepcopy(d)
            c[0].append(1)
            return x * len(c[1])""",
    "finalizer": """
        class A:
            def __del__(self): log.append(1)
        def f(x):
            A()
            return x * len(log)""",
    "virtual_subclass": """
        import abc
        class A(abc.ABC): pass
        b = Box()
        f = lambda x: x + isinstance(b, A)
        change = lambda: A.register(Box)""",
    "match_without_attribute": """
        class Q: __match_args__ = ('a',)
        def f(x):
            try:
                match Q():
                    case Q(1): return x
                    case _: return x * 2
            except AttributeError: return x * 3""",
    "match_object_by_position": """
        class Q: pass
        def f(x):
            try:
                match Q():
                    case Q(a): return x * 2
            except TypeError: return x * 3""",
}
