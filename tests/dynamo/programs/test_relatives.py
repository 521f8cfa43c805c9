"""Relatives of the reported programs, family by family.

Each is a few lines of set-up, a function `f`, and a change. `f` is called twice before the change
and twice after it, and everything that `seen` names is compared too.
"""

import textwrap

import pytest

from tests.dynamo.programs.harness import scenario

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, enum, functools, heapq, itertools
import math, operator, os, random, sys, types, torch, torch.nn.functional as F
from torch import nn
x = torch.linspace(-1, 2, 6)
args, seen, log = (), [], []
def change(): pass
class Box:
    def __init__(self, **given): self.__dict__.update(given)
"""
MODEL = "m = nn.Sequential(nn.Linear(6, 6), nn.Tanh())\nf = lambda x: m(x)\n"

PROGRAMS = {
    # State that is read once
    "pre_hook": MODEL + "change = lambda: m[0].register_forward_pre_hook(lambda m, a: (a[0] * 2,))",
    "removed_hook": MODEL + "change = m[1].register_forward_hook(lambda m, a, y: y * 2).remove",
    "second_hook": MODEL
    + "change = lambda: m[1].register_forward_hook(lambda m, a, y: y * 2)\nchange()",
    "global_hook": MODEL
    + """def change():
    global tidy
    tidy = nn.modules.module.register_module_forward_hook(lambda m, a, y: y * 2).remove""",
    "backward_hook": """
        m = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        f = lambda x: m(x + 1) * 2
        x.requires_grad_()
        finish = lambda y: torch.autograd.grad(y.sum(), x)
        change = lambda: m[1].register_full_backward_hook(lambda m, i, o: (i[0] * 3,))""",
    "forward_on_instance": MODEL + "def change(): m[1].forward = torch.sin",
    "parametrization": MODEL + "change = lambda: nn.utils.parametrizations.weight_norm(m[0])",
    "class_exchanged": MODEL + "def change(): m[1].__class__ = nn.Sigmoid",
    "parameter_hidden": MODEL + "def change(): vars(m[0])['bias'] = torch.ones(6)",
    "property_hides_submodule": """
        class M(nn.Module): pass
        m = M(); m.act = nn.Tanh()
        f = lambda x: m.act(x)
        def change(): M.act = property(lambda self: torch.sin)""",
    "getattr_default": "b = Box()\nf = lambda x: x * getattr(b, 'k', 2)\ndef change(): b.k = 5",
    "caught_attribute_error": """
        b = Box()
        def f(x):
            try: return x * b.k
            except AttributeError: return x + 1
        def change(): Box.k = 5""",
    "equal_class_constants": """
        class A: k = 2
        class B: k = 2
        a, b = A(), B()
        f = lambda x: x * a.k + b.k
        def change(): B.k = 7""",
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
    "method_of_base_class": """
        class A:
            def g(self, x): return x * 2
        class B(A):
            def g(self, x): return super().g(x) + 1
        b = B()
        f = lambda x: b.g(x)
        def change(): A.g = lambda self, x: x * 3""",
    "code_of_property": """
        class A:
            k = property(lambda self: 2)
            s = staticmethod(lambda: 3)
        a = A()
        f = lambda x: x * a.k + a.s()
        def change(): A.k.fget.__code__ = (lambda self: 9).__code__""",
    "truth_added": "b = Box()\nf = lambda x: x + 1 if b else x * 2\n"
    "def change(): Box.__bool__ = lambda self: False",
    "class_attribute_set_inside": """
        class A: n = 0
        a = A()
        def f(x):
            A.n += 1
            return x * a.n""",
    "builtin_hidden": "f = lambda x: x * abs(-2)\ndef change(): globals()['abs'] = lambda n: 7",
    "function_attribute": "def g(): pass\nf = lambda x: x * getattr(g, 'k', 2)\n"
    "def change(): g.k = 3",
    "environment_membership": """
        f = lambda x: x + ('PROGRAM_FLAG' in os.environ)
        def change(): os.environ['PROGRAM_FLAG'] = '1'
        tidy = lambda: os.environ.pop('PROGRAM_FLAG')""",
    "context_variable": "v = contextvars.ContextVar('v', default=2)\n"
    "f = lambda x: x * v.get() + v.get(7)\nchange = lambda: v.set(3)",
    "context_variable_stays_set": """
        v = contextvars.ContextVar('v', default=2)
        def f(x):
            v.set(v.get() + 1)
            return x * v.get()""",
    "class_in_closure": """
        class A: k = 2
        class B: k = 3
        def make(cls): return lambda: cls().k
        g = make(A)
        f = lambda x: x * g()
        def change(): globals()['g'] = make(B)""",
    "same_code_other_globals": """
        spaces = [{'k': k, '__builtins__': __builtins__} for k in (2, 3)]
        code = (lambda x: x * k).__code__
        g = types.FunctionType(code, spaces[0])
        f = lambda x: g(x)
        def change(): globals()['g'] = types.FunctionType(code, spaces[1])""",
    "dict_order": "d = {'a': 1, 'b': 2}\nf = lambda x: x * list(d.values())[0]\n"
    "def change(): d['a'] = d.pop('a')",
    "dict_length": "d = {'a': 1}\nf = lambda x: x * len(d) + bool(d)\ndef change(): d['b'] = 1",
    "instance_dict_length": "b = Box(a=1)\nf = lambda x: x * len(vars(b))\ndef change(): b.c = 1",
    "thread_count": """
        n = torch.get_num_threads()
        f = lambda x: x * torch.get_num_threads()
        change, tidy = lambda: torch.set_num_threads(n + 1), lambda: torch.set_num_threads(n)""",
    "constant_result": "d = {'k': 2}\ng = torch.compiler.assume_constant_result(lambda: d['k'])\n"
    "f = lambda x: x * g()\ndef change(): d['k'] = 3",
    "tensor_attribute": "f = lambda x: x * getattr(x, 'k', 2)\ndef change(): x.k = 3",
    "tensor_method_replaced": """
        torch.Tensor.twice = lambda t: t * 2
        f = lambda x: (x + 1).twice()
        def change(): torch.Tensor.twice = lambda t: t * 3
        tidy = lambda: delattr(torch.Tensor, 'twice')""",
    # Identity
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
    "object_as_key": "a, b = Box(), Box()\nf = lambda x: x * len({a: 1, b: 2}) + (a == b)\n"
    "def change(): globals()['b'] = a",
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
    "globals_as_a_dict": "k = 1\ndef f(x):\n    globals()['k'] += 1\n    return x * k",
    # Objects with state
    "shared_random": "random.seed(0)\nf = lambda x: x.double() * random.random()",
    "reseeded_random": "def f(x):\n    random.seed(3)\n    return x * random.randint(1, 99)",
    "random_choice": "r = random.Random(1)\nf = lambda x: x * r.choice([1, 2, 3]) + r.gauss(0, 1)",
    "cached_constant": "k = 2\ng = functools.cache(lambda: k)\nf = lambda x: x * g()\n"
    "def change(): globals()['k'] = 3",
    "cleared_cache": "k = 2\ng = functools.cache(lambda: k)\nf = lambda x: x * g()\n"
    "def change(): globals()['k'] = 3; g.cache_clear()",
    "cached_list": "g = functools.cache(lambda: [])\n"
    "def f(x):\n    g().append(1)\n    return x * len(g())",
    "cached_method": """
        class A:
            @functools.cache
            def noise(self): return torch.randn(6)
            @functools.cached_property
            def more(self): return torch.randn(6)
        a = A()
        f = lambda x: x * a.noise() + a.more""",
    "counter": "c = itertools.count(1)\nf = lambda x: x * next(c)",
    "cycle": "c = itertools.cycle([1, 2, 3])\nf = lambda x: x * next(c)",
    "tuple_iterator": "c = iter(tuple(range(9)))\nf = lambda x: x * next(c)",
    "range_iterator": "c = iter(range(9))\nf = lambda x: x * next(c)",
    "list_iterator": "c = iter(list(range(9)))\nf = lambda x: x * next(c)",
    "returned_iterator": """
        def f(x):
            items = [x + 1]
            return items, iter(items)
        finish = lambda y: (y[0].append(1), list(y[1]))""",
    "returned_expression": "f = lambda x: (x + 1, (log.append(n) for n in (1, 2)))\n"
    "finish = lambda y: (len(log), next(y[1]))",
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
    "reinserted_key": "d = {'a': 1, 'b': 2}\nseen = [d.keys()]\n"
    "def f(x):\n    k = next(iter(d))\n    d[k] = d.pop(k)\n    return x * d[k]",
    "oldest_popped": "d = collections.OrderedDict.fromkeys('abcdef', 2)\nseen = [d]\n"
    "f = lambda x: x * d.popitem(last=False)[1]",
    "bounded_deque": "q = collections.deque([1], maxlen=2)\nseen = [q]\n"
    "def f(x):\n    q.append(len(q))\n    return x * sum(q)",
    "rotated_deque": "q = collections.deque([1, 2, 3])\ndef f(x):\n    q.rotate()\n    return x * q[0]",
    "default_dict": "d = collections.defaultdict(int)\nseen = [d]\n"
    "def f(x):\n    d[len(d)] += 1\n    return x * len(d)",
    "set_order": "f = lambda x: (x + 1)[[n for n in {5, 1, 3}]]",
    "set_pop": "f = lambda x: x * set([5, 1, 3]).pop()",
    "set_written": "s = {1}\nseen = [s]\ndef f(x):\n    s.add(len(s) + 1)\n    s.discard(1)\n    return x * len(s)",
    "set_subclass": "class S(set): pass\ns = S()\ndef f(x):\n    s.add(len(s))\n    return x * len(s)",
    "mutable_default": "def g(items=[]):\n    items.append(1)\n    return len(items)\n"
    "f = lambda x: x * g()",
    "heap": "h = [3, 5]\nseen = [h]\ndef f(x):\n    heapq.heappush(h, 1)\n    return x * h[-1]",
    "bytearray": "b = bytearray(1)\ndef f(x):\n    b[0] += 1\n    return x * b[0]",
    "torch_generator": "g = torch.Generator().manual_seed(1)\n"
    "f = lambda x: x + torch.rand(6, generator=g) * (x + 1)",
    # Numbers
    **{
        name: f"args = (a,) = ({first},)\nf = lambda x, a: (x + 1, {expression})\n"
        f"def change(): globals()['args'] = ({second},)"
        for name, expression, first, second in [
            ("round_float", "x * round(a, 1)", 0.25, 0.35),
            ("round_half", "x * round(a)", 0.5, 2.5),
            ("round_tens", "x * round(a, -1)", 17, 25),
            ("format_call", "format(a, '04d')", 17, 25),
            ("format_method", "'{:.2f}'.format(a)", 0.25, 0.375),
            ("format_percent", "'%03d' % a", 17, 25),
            ("format_conversion", "f'{a!r:>5}'", 17, 25),
            ("format_as_key", "{'k17': 1, 'k25': 2}[f'k{a}']", 17, 25),
            ("format_compared", "f'{a}' == '25'", 17, 25),
            ("format_width", "f'{3:{a}d}'", 2, 4),
            ("text", "str(a) + repr(a)", 17, 25),
            ("negative_modulo", "x * (a % -3) + a // -4 + divmod(a, 5)[1]", 17, -25),
            ("negative_power", "x * a ** -1", 2, 4),
            ("huge_int", "a * 2 ** 70 % 7", 2, 5),
            ("division_by_zero", "10 // a if a else 0", 2, 0),
            ("float_is_integer", "a.is_integer()", 0.5, 2.0),
            ("int_of_float", "x[: int(a * 10)]", 0.3, 0.5),
            ("nan", "x * 2 if a != a else x", 0.5, "math.nan"),
            ("type_change", "x * a, type(a).__name__", 1, True),
        ]
    },
    # Tensors
    "legacy_long": "f = lambda x: torch.LongTensor(x.size()).fill_(1)",
    "legacy_new": "f = lambda x: x.new(x.size()).fill_(1)",
    "stride_of_result": "x = x.view(2, 3).T\nf = lambda x: x * (x // x.contiguous()).stride(0)",
    "storage_offset": "f = lambda x: x * x.storage_offset()\ndef change(): globals()['x'] = torch.ones(8)[2:]",
    "data_of_parameter": """
        m = nn.Linear(6, 6)
        def f(x):
            old = m.weight.data
            m.weight.data = old * 0.5
            return m(x), old""",
    **{
        f"subclass_{name}": f"class T(torch.Tensor):\n    def __{name}__(self, *a): return {result}\n"
        f"x = x.as_subclass(T)\nf = lambda x: ({use}, torch.ones(2) + 1)\n"
        "finish = lambda y: torch.as_tensor(y[0]).tolist()"
        for name, result, use in [
            ("rmul", "torch.sin(self)", "2 * x"),
            ("neg", "torch.sin(self)", "-x"),
            ("iadd", "torch.sin(self)", "operator.iadd(x, 1)"),
            ("getitem", "torch.sin(self)", "x[0]"),
            ("lt", "torch.sin(self)", "x < 1"),
            ("len", "2", "len(x)"),
            ("matmul", "torch.sin(self)", "x @ x"),
        ]
    },
    "subclass_method": """
        class P(nn.Parameter):
            def sum(self): return self.mean()
        p = P(torch.ones(3))
        f = lambda x: x * p.sum()""",
    "mode_entered_inside": """
        class More(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                y = func(*args, **(kwargs or {}))
                return y + 1 if func is torch.sin else y
        def f(x):
            with More():
                y = torch.sin(x)
                torch._dynamo.graph_break()
                return torch.sin(y)""",
    # Custom derivatives
    "backward_reads_state": """
        k = [2]
        class Reverse(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.view_as(x))
            backward = staticmethod(lambda ctx, g: g * -k[0])
        x.requires_grad_()
        f = lambda x: Reverse.apply(x * 2).sin()
        def finish(y):
            k[0] += 1
            return torch.autograd.grad(y.sum(), x)""",
    "custom_second_derivative": """
        class Cube(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x ** 3
            backward = staticmethod(lambda ctx, g: g * 3 * ctx.saved_tensors[0] ** 2)
        x.requires_grad_()
        f = lambda x: Cube.apply(x * 2).sum()
        grad = torch.autograd.grad
        finish = lambda y: grad(grad(y, x, create_graph=True)[0].sum(), x)""",
    "custom_vmap": """
        class Odd(torch.autograd.Function):
            forward = staticmethod(lambda x: x * 2)
            setup_context = staticmethod(lambda ctx, inputs, output: None)
            vmap = staticmethod(lambda info, dims, x: (x * 3, dims[0]))
        f = lambda x: torch.vmap(Odd.apply)(x + 1)""",
    # Modules of torch
    "encoder_layer": """
        m = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().requires_grad_(False)
        x = torch.randn(2, 5, 16)
        f = lambda x: m(x) + 1""",
    "decoder_layer": """
        m = nn.TransformerDecoderLayer(16, 2, 32, batch_first=True).eval().requires_grad_(False)
        x = torch.randn(2, 5, 16)
        f = lambda x: m(x, x * 2)""",
    "attention_weights": """
        m = nn.MultiheadAttention(16, 2, batch_first=True).eval().requires_grad_(False)
        x, mask = torch.randn(2, 5, 16), torch.arange(10).view(2, 5) > 7
        f = lambda x: m(x, x, x, key_padding_mask=mask)""",
    "loss_made_inside": "t = torch.tensor(2)\n"
    "f = lambda x: nn.CrossEntropyLoss(label_smoothing=0.1, reduction='none')(x, t)",
    # Python's own semantics
    "copied_object": "b = Box(k=[1])\ndef f(x):\n    c = copy.copy(b)\n    c.k.append(1)\n    return x * len(b.k)",
    "deep_copy": "a = [1]\nd = [a, a]\ndef f(x):\n    c = copy.deepcopy(d)\n    c[0].append(1)\n    return x * len(c[1])",
    "list_added_in_place": "a = [1]\nb = Box(k=a)\ndef f(x):\n    b.k += [1]\n    return x * len(a)",
    "dict_view_is_live": "def f(x):\n    d = {'a': 1}\n    v = d.values()\n    d['b'] = 2\n    return x * sum(v)",
    "returned_view": "d = {'a': 1}\nf = lambda x: (x + 1, d.keys())\nfinish = lambda y: (d.setdefault(len(d), 1), list(y[1]))",
    "returned_dict_iterator": "f = lambda x: (x + 1, iter({'a': 1, 'b': 2}.items()))\nfinish = lambda y: (next(y[1]), next(y[1]))",
    "lazy_map": "def f(x):\n    m = map(log.append, (1, 2))\n    return x * len(log), m\nfinish = lambda y: (y[0], next(y[1]))",
    "lazy_enumerate": "def f(x):\n    e = enumerate(log.append(n) for n in (1, 2))\n    next(e)\n    return x * len(log)",
    "lazy_islice": "def f(x):\n    list(itertools.islice((log.append(n) for n in range(5)), 2))\n    return x * len(log)",
    "equal_keys": "f = lambda x: x * len({1: 0, 1.0: 0, True: 0}) + list({1.0: 0, 1: 0})[0]",
    "stable_sort": "f = lambda x: x * sorted([(1, 2), (1, 3)], key=lambda p: p[0], reverse=True)[0][1]",
    "float_sum": "f = lambda x: x.double() * sum([0.1] * 10) + math.fsum([0.1] * 10)",
    "late_binding": "f = lambda x: x * sum(g() for g in [lambda: i for i in range(3)])",
    "finally_returns": "def f(x):\n    try: raise KeyError\n    except KeyError: return x\n    finally: return x * 2",
    "deleted_attribute": "b = Box()\nBox.k = 1\ndef f(x):\n    b.k = 5\n    del b.k\n    return x * b.k",
    "slots": "class S: __slots__ = ('k',)\ns = S()\nf = lambda x: x * getattr(s, 'k', 2)\ndef change(): s.k = 4",
    "enum_member": "E = enum.Enum('E', 'a b')\nargs = (E.a,)\nf = lambda x, e: x * e.value\ndef change(): globals()['args'] = (E.b,)",
    "partial_keywords": "g = functools.partial(torch.add, alpha=2)\nf = lambda x: g(x, x)\ndef change(): g.keywords['alpha'] = 3",
    "bound_method_exchanged": """
        class A:
            def a(self): return 2
            def b(self): return 3
        o = A(); g = o.a
        f = lambda x: x * g()
        def change(): globals()['g'] = o.b""",
    "bound_tensor_method": "g = torch.ones(6).mul\nf = lambda x: g(x) + 1\ndef change(): globals()['g'] = torch.ones(6).add",
    "operator_getter": "g = operator.itemgetter(0)\nf = lambda x: x * g((2, 3))\ndef change(): globals()['g'] = operator.itemgetter(1)",
    "thread_local": "import threading\nt = threading.local()\nf = lambda x: x * getattr(t, 'k', 2)\ndef change(): t.k = 3",
    "weak_reference": "import weakref\nb = Box()\nr = weakref.ref(b)\nf = lambda x: x * (2 if r() else 3)\ndef change(): del globals()['b']",
    "finalizer": "class A:\n    def __del__(self): log.append(1)\ndef f(x):\n    A()\n    return x * len(log)",
    "single_dispatch": "g = functools.singledispatch(lambda v: 2)\nf = lambda x: x * g(1)\nchange = lambda: g.register(int, lambda v: 3)",
    "virtual_subclass": "import abc\nclass A(abc.ABC): pass\nb = Box()\nf = lambda x: x + isinstance(b, A)\nchange = lambda: A.register(Box)",
    "effects_in_order": "a = Box(k=0)\nclass W:\n    def __setattr__(self, n, v): log.append((n, a.k))\nw = W()\ndef f(x):\n    w.p = 1\n    a.k += 1\n    return x + 1",
    "function_made_inside": "def f(x):\n    def g(k=len(log)): return k\n    g.tag = 1\n    return x + 1, g\nfinish = lambda y: (y[1](), y[1].tag, y[1].__name__)",
    "exception_returned": "def f(x):\n    try: raise KeyError(1) from ValueError(2)\n    except KeyError as e: return x + 1, e\nfinish = lambda y: repr((y[1], y[1].__cause__))",
    "tensor_in_list": "f = lambda x: x * (x[0] in [x[1], x[0]]) + [x[1], x[0]].index(x[0])",
    "grad_set_inside": "w = torch.ones(6, requires_grad=True)\nw.grad = torch.ones(6)\ndef f(x):\n    old = w.grad\n    w.grad = old * 2\n    return old + x, old",
    "leaf_question": "w = torch.ones(6, requires_grad=True)\nargs = (w,)\nf = lambda x, w: x + w.is_leaf + (w.grad_fn is None)\ndef change(): globals()['args'] = (w * 1,)",
    "same_tensor_back": "f = lambda x: x + (x.contiguous() is x) + (x.to(torch.float32) is x) * 2 + ((x + 0) is x) * 4",
    "view_question": "f = lambda x: x + (x._base is None)\ndef change(): globals()['x'] = torch.ones(7)[:6]",
    "buffer_rebound": "m = nn.BatchNorm1d(6)\ndef f(x):\n    old = m.running_mean\n    m.running_mean = old + x\n    return old * 2, old",
    "hook_added_inside": MODEL
    + "def f(x):\n    h = m[1].register_forward_hook(lambda m, a, y: y * 2)\n    y = m(x)\n    h.remove()\n    return y + m(x)",
    "fast_path_switch": """
        m = nn.MultiheadAttention(64, 4, batch_first=True).eval().requires_grad_(False)
        x = torch.randn(3, 17, 64)
        f = lambda x: m(x, x, x, need_weights=False)[0]
        change = lambda: torch.backends.mha.set_fastpath_enabled(False)
        tidy = lambda: torch.backends.mha.set_fastpath_enabled(True)""",
    "setting_read": """
        f = lambda x: x + torch.backends.mkldnn.enabled + torch.is_anomaly_enabled() * 2
        change = lambda: torch.set_anomaly_enabled(True)
        tidy = lambda: torch.set_anomaly_enabled(False)""",
    "seed_inside": "def f(x):\n    a = torch.rand(6)\n    torch.manual_seed(3)\n    return a + torch.rand(6) * torch.initial_seed()",
    "forked_generator": "def f(x):\n    a = x * torch.rand(6)\n    with torch.random.fork_rng(): a = a + torch.rand(6)\n    return a + torch.rand(6)",
    # Errors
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
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_relative(name, caplog):
    @scenario(may_skip_capture=name in NO_GRAPH)
    def test(wrap):
        space = {}
        exec(PRELUDE + textwrap.dedent(PROGRAMS[name]), space)
        run, results = wrap(space["f"]), []
        try:
            for step in range(4):
                if step == 2:
                    space["change"]()
                result = run(space["x"], *space["args"])
                results += [space.get("finish", lambda y: y)(result), repr(space["seen"])]
        finally:
            space.get("tidy", lambda: None)()
        return results, space["log"]

    test(caplog)


# Dynamo cannot resume in these, so Python runs the whole function.
NO_GRAPH = {"object_and_its_dict", "globals_as_a_dict", "set_order", "index_error_caught"}
