"""Text that is formatted from something which changes."""

# A dataclass needs a module, or it leaves `builtins` holding itself, which Dynamo cannot walk.
PROGRAMS = {
    "text_of_a_loss_that_is_logged": """
        def f(x):
            loss = x.square().mean()
            log.append(f'{loss:.3f} of {x.shape}, at most {x.max()}')
            return x + 1""",
    "text_of_a_list_just_written": """
        args, seen = (17,), [1]
        def f(x, a):
            seen.append(a)
            return x + 1, f'{seen}', x * 2
        def change(): globals()['args'] = (25,)""",
    "text_of_a_constant_dict_just_written": """
        args, seen = (17,), {'calls': 0}
        def f(x, a):
            seen['last'] = 3
            return x + 1, '{} {}'.format((seen,), a)
        def change(): globals()['args'] = (25,); seen.pop('last')""",
    "text_of_an_object_whose_list_was_written": """
        __name__ = '__main__'
        @dataclasses.dataclass
        class Bag: items: list
        args, bag = (17,), Bag(seen)
        def f(x, a):
            seen.append(a)
            return x + 1, f'{bag}'
        def change(): globals()['args'] = (25,)""",
    "text_of_a_new_object": """
        __name__ = '__main__'
        @dataclasses.dataclass
        class Bag: size: int = 0
        args = (17,)
        def f(x, a):
            y, bag = x + 1, Bag(a)
            return y, f'{bag}'
        def change(): globals()['args'] = (25,)""",
    "text_of_a_list_formatted_twice": """
        def f(x):
            items = [x + 1]
            first = f'{items}'
            items.append(2)
            second = f'{items}'
            items.pop()
            return second""",
    "text_of_a_dict_whose_key_changes": """
        def f(x):
            entries = {'a': x + 1}
            text = '{}'.format(entries)
            entries['b'] = entries.pop('a')
            return text, x * 2""",
    "text_of_an_object_whose_tensor_is_written": """
        held = types.SimpleNamespace(total=torch.zeros(6))
        def f(x):
            text = '{}'.format(held)
            held.total.add_(x)
            return x + 1, text""",
    "text_of_running_statistics": """
        norm = nn.BatchNorm1d(1).requires_grad_(False)
        f = lambda x: ('{}'.format(norm.running_mean), norm(x[:, None]))""",
    "text_of_a_tensor_written_through_data": """
        w = torch.ones(6)
        f = lambda x: ('{}'.format(w), w.data.mul_(2) + x)""",
    "text_of_a_tensors_attribute": """
        x.tag = 0
        def f(x):
            x.tag += 1
            return x + 1, '{0.tag}'.format(x)""",
    "text_of_a_class_attribute": """
        Box.size = 0
        f = lambda x: (x + 1, '{0.size}'.format(Box))
        def change(): Box.size = 1""",
    "member_of_a_text_enum_that_is_added_to": """
        class Split(str, enum.Enum): TRAIN = "train"
        f = lambda x: (x + 1, Split.TRAIN + "_loss", Split.TRAIN + Split.TRAIN)""",
    "member_of_a_tuple_enum_that_is_added_to": """
        class Size(tuple, enum.Enum): SMALL = (2, 3)
        f = lambda x: (x + 1, Size.SMALL + (4,))""",
    "list_that_a_member_of_an_enum_repeats_in_place": """
        class Count(enum.IntEnum): TWO = 2
        def f(x, names):
            y = x + 1
            names *= Count.TWO
            return y * 2
        call = lambda run: (run(x, names := ["a"]), names)""",
    "object_with_an_index_that_is_multiplied_in_place": """
        class Count:
            def __index__(self): return 2
        def f(x, count):
            y = x + 1
            count *= [1]
            return y, count
        call = lambda run: run(x, Count())""",
    "subclass_of_list_that_is_added_to_in_place": """
        class Names(list): pass
        def f(x, names, more):
            y = x + 1
            names += more
            return y * 2, list(names)
        call = lambda run: (run(x, names := Names(["a"]), ["b"]), list(names))""",
    "text_of_an_enum_that_reads_a_global": """
        class Mode(enum.Enum):
            ON = 1
            def __str__(self): return 'on' * len(seen)
        f = lambda x: (x + 1, '{}'.format(Mode.ON))
        def change(): seen.append(1)""",
    "text_that_counts_and_is_not_used": """
        class Counted:
            calls = 0
            def __repr__(self):
                self.calls += 1
                return 'counted'
        counted = Counted()
        def f(x):
            '{}'.format(counted)
            return x + counted.calls""",
    "text_in_a_format_that_is_refused": """
        def f(x):
            try: text = f'{x:.2f}'
            except TypeError: text = 'refused'
            return x + 1, text""",
    "reversed_text_is_returned": """
        args, finish = ('ab',), lambda y: (type(y[1]).__name__, list(y[1]))
        f = lambda x, text: (x + 1, reversed(text))
        def change(): globals()['args'] = ('size',)""",
}
