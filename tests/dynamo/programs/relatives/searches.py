"""Searches through containers, and conversions, on values that are not constants."""

_CHANGING = """
        class Like:
            def __init__(self, v): self.v = v
            def __eq__(self, other): return self.v == other
            def __repr__(self): return f'Like{self.v}'
            def __index__(self): return self.v
        def call(run): return [run(x, n, float(n), torch.tensor(n), Like(n)) for n in (4, 3, 2)]
        f = lambda x, n, r, t, like: (x + 1, """

PROGRAMS = {
    "list_with_its_own_search": """
        class Names(list):
            def __contains__(self, name): return super().__contains__(name.lower())
        names = Names(["relu"])
        f = lambda x: (x + 1) * (2 if "ReLU" in names else 3)""",
    "changing_number_in_sequence": _CHANGING
    + "2 in [n, 7], 2 not in (7, r), 2 in collections.deque([n]), (2, 1) in [(n, 1)])",
    "object_in_list": _CHANGING + "2 in [like], (1, like) in {1: 2}.items())",
    "number_in_range": _CHANGING
    + "repr(2 in range(3)), n in range(-4, 9, 2), n in range(3, -9, -3), n in range(3))",
    "none_among_tensors": _CHANGING + "None in (x, t), None in [x, None], x in [x])",
    "tensors_counted": _CHANGING + "repr([t].count(2)), repr(operator.countOf([2], t)))",
    "formatted_key": _CHANGING + "{f'{n}': 1}.get('2'))",
    "text_of_object": _CHANGING + "str(like), '%s' % (like,))",
    "float_of_index": _CHANGING + "repr(float(like)))",
    "bool_and_int": _CHANGING + "repr(operator.and_(n > 2, 1)))",
    "counted_from_a_bool": _CHANGING + "repr(list(enumerate('a', n > 2))))",
    "tensor_equals_item": """
        def has(items, sought): return sought in items
        args = (torch.tensor(3),)
        f = lambda x, t: (x + 1, repr(has([t], 2)), repr(has([2], t)))
        def change(): globals()['args'] = (torch.tensor(2),)""",
    "found_by_identity": """
        class Never:
            def __eq__(self, other): return False
        args = (Never(),)
        f = lambda x, a: (x + 1, a in [a], a in iter([a]), a in {1: a}.values())""",
    "nan_as_key": """
        args = (0.5,)
        f = lambda x, a: (x + 1, {a: 1}.get(a))
        def change(): globals()['args'] = (math.nan,)""",
    **{
        f"nan_{name}": f"""
        args = (math.nan, math.nan)
        f = lambda x, a, b: (x + 1, {search})
        def change(): globals()['args'] = (math.nan, float('nan'))"""
        for name, search in {
            "counted": "[a].count(b)",
            "counted_by_operator": "operator.countOf([a], b)",
            "in_a_tuple": "(a,) in [(b,)]",
            "indexed": "[a, b].index(b)",
            "in_compared_lists": "[1, a] == [1, b]",
        }.items()
    },
    "entry_without_a_hash": """
        def has(key):
            try: return (key, 1) in {1: 1}.items()
            except TypeError: return None
        f = lambda x: (x + 1, has([1]), has(1), has(2))""",
    "class_gains_a_str": """
        class Named:
            def __repr__(self): return 'repr'
        args = (Named(),)
        f = lambda x, named: (x + 1, str(named))
        def change(): Named.__str__ = lambda self: 'str'""",
    "range_of_float": """
        def count(a):
            try: return len(range(a))
            except TypeError: return -1
        f = lambda x, a: (x + 1, count(a))
        def call(run): return [run(x, a) for a in (2, 2.0, 3.0)]""",
}
