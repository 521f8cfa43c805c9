"""Python numbers that change between calls."""

PROGRAMS = {
    "tensor_compared_with_a_member_of_an_enum": """
        class Token(enum.IntEnum): END = 2
        f = lambda x: (x * 1 == Token.END, Token.END != x)""",
    "changing_number_compared_with_a_member_of_an_enum": """
        class Token(enum.IntEnum): END = 4
        f = lambda x, n: (x + 1, n == Token.END, (n, 1) == (Token.END, 1))
        numbers = iter((2, 3, 4, 5))
        call = lambda run: run(x, next(numbers))""",
    "numpy_object_that_is_called": """
        import numpy
        curve = numpy.poly1d([2.0, 1.0])
        f = lambda x: (x + 1) * float(curve(3))""",
    "round_float": """
        args = (a,) = (0.25,)
        f = lambda x, a: (x + 1, x * round(a, 1))
        def change(): globals()['args'] = (0.35,)""",
    "round_half": """
        args = (a,) = (0.5,)
        f = lambda x, a: (x + 1, x * round(a))
        def change(): globals()['args'] = (2.5,)""",
    "round_tens": """
        args = (a,) = (17,)
        f = lambda x, a: (x + 1, x * round(a, -1))
        def change(): globals()['args'] = (25,)""",
    "format_call": """
        args = (a,) = (17,)
        f = lambda x, a: (x + 1, format(a, '04d'))
        def change(): globals()['args'] = (25,)""",
    "format_method": """
        args = (a,) = (0.25,)
        f = lambda x, a: (x + 1, '{:.2f}'.format(a))
        def change(): globals()['args'] = (0.375,)""",
    "format_percent": """
        args = (a,) = (17,)
        f = lambda x, a: (x + 1, '%03d' % a)
        def change(): globals()['args'] = (25,)""",
    "format_conversion": """
        args = (a,) = (17,)
        f = lambda x, a: (x + 1, f'{a!r:>5}')
        def change(): globals()['args'] = (25,)""",
    "format_as_key": """
        args = (a,) = (17,)
        f = lambda x, a: (x + 1, {'k17': 1, 'k25': 2}[f'k{a}'])
        def change(): globals()['args'] = (25,)""",
    "format_compared": """
        args = (a,) = (17,)
        f = lambda x, a: (x + 1, f'{a}' == '25')
        def change(): globals()['args'] = (25,)""",
    "format_width": """
        args = (a,) = (2,)
        f = lambda x, a: (x + 1, f'{3:{a}d}')
        def change(): globals()['args'] = (4,)""",
    "text": """
        args = (a,) = (17,)
        f = lambda x, a: (x + 1, str(a) + repr(a))
        def change(): globals()['args'] = (25,)""",
    "negative_modulo": """
        args = (a,) = (17,)
        f = lambda x, a: (x + 1, x * (a % -3) + a // -4 + divmod(a, 5)[1])
        def change(): globals()['args'] = (-25,)""",
    "negative_power": """
        args = (a,) = (2,)
        f = lambda x, a: (x + 1, x * a ** -1)
        def change(): globals()['args'] = (4,)""",
    "huge_int": """
        args = (a,) = (2,)
        f = lambda x, a: (x + 1, a * 2 ** 70 % 7)
        def change(): globals()['args'] = (5,)""",
    "division_by_zero": """
        args = (a,) = (2,)
        f = lambda x, a: (x + 1, 10 // a if a else 0)
        def change(): globals()['args'] = (0,)""",
    "float_is_integer": """
        args = (a,) = (0.5,)
        f = lambda x, a: (x + 1, a.is_integer())
        def change(): globals()['args'] = (2.0,)""",
    "int_of_float": """
        args = (a,) = (0.3,)
        f = lambda x, a: (x + 1, x[: int(a * 10)])
        def change(): globals()['args'] = (0.5,)""",
    "nan": """
        args = (a,) = (0.5,)
        f = lambda x, a: (x + 1, x * 2 if a != a else x)
        def change(): globals()['args'] = (math.nan,)""",
    "type_change": """
        args = (a,) = (1,)
        f = lambda x, a: (x + 1, x * a, type(a).__name__)
        def change(): globals()['args'] = (True,)""",
    "changing_zero_divisor": """
        args = (2,)
        def f(x, a):
            try: return x * (1 / a)
            except ZeroDivisionError: return x
        def call(run): return [run(x, a) for a in (2, 3, 0, 0.5, 0.25, 0.0)]""",
    "truth_of_numpy_values": """
        import numpy as np
        args = np.float64(0), np.False_
        f = lambda x, a, b: (x + 1 if a else x * 3, b or 2, b and 2)
        def change(): globals()['args'] = np.float64(2), np.True_""",
    "truth_of_an_array": """
        import numpy as np
        done = np.zeros(1)
        f = lambda x: x + 1 if done else x * 3
        def change(): done[0] = 1""",
    "changing_comparison_is_true": """
        call = lambda run: run(x, log.append(0) or len(log))
        f = lambda x, step: x + ((step > 2) is True)""",
    "alternating_sign": """
        call = lambda run: run(x, log.append(0) or len(log))
        f = lambda x, step: x * (-1) ** step""",
    "zeros_in_complex_numbers": """
        f = lambda x: torch.view_as_real(x * complex(-0.0, 1) + x * complex(0, -0.0)).clone()""",
    "negative_base": "f = lambda x: (-2) ** x.round() + (-0.5) ** x.long()",
    "number_updated_by_a_tensor": """
        args = ([1, x],)
        def f(x, terms):
            n = len(x)
            total = n
            total += x
            return functools.reduce(operator.iadd, terms), total * n
        def change(): args[0][0] = 2""",
    "item_types_of_a_layer": """
        layer = nn.Flatten()
        layer.gains = (1, 2)
        model = nn.Sequential(*(nn.Identity() for _ in range(20)), layer)
        f = lambda x: model[:-1](x).long() * model[-1].gains[0]
        def change(): layer.gains = (1.0, 2)""",
    "item_types_of_a_lone_layer": """
        layer = nn.Flatten()
        layer.gains = (1, 2)
        f = lambda x: x.long() * layer.gains[0]
        def change(): layer.gains = (1.0, 2)""",
    "size_from_floats_that_round": """
        given = [(8, 0.75), (6, 0.5), (10, 0.9), (10, 0.9)]
        def f(x, share):
            kept = int(len(x) * (1 - share))
            return x[:kept] * 2 if kept else -x
        def call(run):
            length, share = given.pop(0)
            return run(torch.ones(length), share)""",
    "unused_quotient_raises": """
        given = [2, 3, 0, 0.5]
        def f(x, n):
            unused = 1 / n
            return x * 2
        def call(run):
            try: return run(x, given.pop(0))
            except ZeroDivisionError: return None""",
}
