"""Tensors as objects, custom derivatives and torch's modules."""

# ruff: noqa: E501

PROGRAMS = {
    "legacy_long": "f = lambda x: torch.LongTensor(x.size()).fill_(1)",
    "legacy_new": "f = lambda x: x.new(x.size()).fill_(1)",
    "stride_of_result": """
        x = x.view(2, 3).T
        f = lambda x: x * (x // x.contiguous()).stride(0)""",
    "storage_offset": """
        f = lambda x: x * x.storage_offset()
        def change(): globals()['x'] = torch.ones(8)[2:]""",
    "data_of_parameter": """
        m = nn.Linear(6, 6)
        def f(x):
            old = m.weight.data
            m.weight.data = old * 0.5
            return m(x), old""",
    "subclass_rmul": """
        class T(torch.Tensor):
            def __rmul__(self, *a): return torch.sin(self)
        x = x.as_subclass(T)
        f = lambda x: (2 * x, torch.ones(2) + 1)
        finish = lambda y: torch.as_tensor(y[0]).tolist()""",
    "subclass_neg": """
        class T(torch.Tensor):
            def __neg__(self, *a): return torch.sin(self)
        x = x.as_subclass(T)
        f = lambda x: (-x, torch.ones(2) + 1)
        finish = lambda y: torch.as_tensor(y[0]).tolist()""",
    "subclass_iadd": """
        class T(torch.Tensor):
            def __iadd__(self, *a): return torch.sin(self)
        x = x.as_subclass(T)
        f = lambda x: (operator.iadd(x, 1), torch.ones(2) + 1)
        finish = lambda y: torch.as_tensor(y[0]).tolist()""",
    "subclass_getitem": """
        class T(torch.Tensor):
            def __getitem__(self, *a): return torch.sin(self)
        x = x.as_subclass(T)
        f = lambda x: (x[0], torch.ones(2) + 1)
        finish = lambda y: torch.as_tensor(y[0]).tolist()""",
    "subclass_lt": """
        class T(torch.Tensor):
            def __lt__(self, *a): return torch.sin(self)
        x = x.as_subclass(T)
        f = lambda x: (x < 1, torch.ones(2) + 1)
        finish = lambda y: torch.as_tensor(y[0]).tolist()""",
    "subclass_len": """
        class T(torch.Tensor):
            def __len__(self, *a): return 2
        x = x.as_subclass(T)
        f = lambda x: (len(x), torch.ones(2) + 1)
        finish = lambda y: torch.as_tensor(y[0]).tolist()""",
    "subclass_matmul": """
        class T(torch.Tensor):
            def __matmul__(self, *a): return torch.sin(self)
        x = x.as_subclass(T)
        f = lambda x: (x @ x, torch.ones(2) + 1)
        finish = lambda y: torch.as_tensor(y[0]).tolist()""",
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
    "loss_made_inside": """
        t = torch.tensor(2)
        f = lambda x: nn.CrossEntropyLoss(label_smoothing=0.1, reduction='none')(x, t)""",
    "tensor_in_list": "f = lambda x: x * (x[0] in [x[1], x[0]]) + [x[1], x[0]].index(x[0])",
    "grad_set_inside": """
        w = torch.ones(6, requires_grad=True)
        w.grad = torch.ones(6)
        def f(x):
            old = w.grad
            w.grad = old * 2
            return old + x, old""",
    "leaf_question": """
        w = torch.ones(6, requires_grad=True)
        args = (w,)
        f = lambda x, w: x + w.is_leaf + (w.grad_fn is None)
        def change(): globals()['args'] = (w * 1,)""",
    "same_tensor_back": """
        f = lambda x: x + (x.contiguous() is x) + (x.to(torch.float32) is x) * 2 + ((x + 0) is x) * 4""",
    "view_question": """
        f = lambda x: x + (x._base is None)
        def change(): globals()['x'] = torch.ones(7)[:6]""",
    "buffer_rebound": """
        m = nn.BatchNorm1d(6)
        def f(x):
            old = m.running_mean
            m.running_mean = old + x
            return old * 2, old""",
    "hook_added_inside": """
        m = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        f = lambda x: m(x)
        def f(x):
            h = m[1].register_forward_hook(lambda m, a, y: y * 2)
            y = m(x)
            h.remove()
            return y + m(x)""",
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
    "seed_inside": """
        def f(x):
            a = torch.rand(6)
            torch.manual_seed(3)
            return a + torch.rand(6) * torch.initial_seed()""",
    "forked_generator": """
        def f(x):
            a = x * torch.rand(6)
            with torch.random.fork_rng(): a = a + torch.rand(6)
            return a + torch.rand(6)""",
    "requires_grad_through_view": """
        w = torch.ones(3, requires_grad=True)
        def f(x):
            y = x + 1
            y[:3].mul_(w)
            return y * y.requires_grad""",
    "shape_after_in_place_view": """
        def f(x):
            y = x + 1
            y.unsqueeze_(0)
            z = (x + 2).view(2, 3).clone()
            z.t_()
            return y * y.dim() + z.shape[0]""",
    "retains_question": """
        x = x.requires_grad_() * 1
        f = lambda x: x + x.retains_grad
        change = lambda: x.retain_grad()""",
    "parameter_question": """
        args = (torch.ones(6),)
        f = lambda x, w: x + isinstance(w, nn.Parameter) + isinstance(w, nn.Buffer) * 2 + isinstance(w, torch.FloatTensor) * 4
        def change(): globals()['args'] = (nn.Buffer(torch.ones(6)),)""",
    "shape_as_tensor": "f = lambda x: torch._shape_as_tensor(x + 1) * 2",
    "function_without_gradient_marks": """
        class G(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return x * (2 if torch.is_grad_enabled() else 3) + ctx.needs_input_grad[0]
            backward = staticmethod(lambda ctx, g: g)
        f = lambda x: G.apply(x + 1)""",
    "function_with_own_apply": """
        class G(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            @classmethod
            def apply(cls, x): return super().apply(x) + 1
        f = lambda x: G.apply(x + 1)""",
    "contiguous_is_self": """
        x = x.view(2, 3).T
        def f(x):
            y = torch.floor_divide(x, x.contiguous() + 3)
            z = y.contiguous()
            z.add_(1)
            return y, z is y""",
    "gradient_deleted": """
        w = torch.ones(6, requires_grad=True); w.grad = torch.ones(6)
        def f(x):
            del w.grad
            return x + (w.grad is None)""",
    "gradient_of_wrong_shape": """
        w = torch.ones(6, requires_grad=True)
        def f(x):
            try: w.grad = x[:2] + 1
            except RuntimeError: return x * 2
            return x""",
    "function_given_a_list": """
        class G(torch.autograd.Function):
            forward = staticmethod(lambda ctx, items: items[0] * 2)
            backward = staticmethod(lambda ctx, g: None)
        x.requires_grad_()
        f = lambda x: G.apply([x]) + 1
        finish = lambda y: (y, y.requires_grad)""",
    "function_gives_its_input_back": """
        class G(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x)
        f = lambda x: x + (G.apply(x) is x)""",
    "mode_changes_operator": """
        class Half(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                y = func(*args, **(kwargs or {}))
                return y * 0.5 if func in (torch.Tensor.__rsub__, torch.Tensor.sub, torch.Tensor.mul, torch.Tensor.add_, F.softmax) else y
        def f(x):
            y = (1 - x) * 2
            y += 1
            return F.softmax(y, 0) - x
        def call(run):
            with Half(): return run(x)""",
    "rows_of_a_tensor": """
        x = torch.tensor([[-0.0, 1], [2, 3]], requires_grad=True)
        def f(x):
            a, b = x
            return a * -0.0 + b * -0.0
        finish = lambda y: torch.autograd.grad(y.sum(), x)""",
    "rows_written": """
        x.requires_grad_()
        def f(x):
            y = x * 1
            for row in y.view(2, 3): row.mul_(2)
            return y""",
    "subclass_acts_once_after_a_break": """
        class T(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                if func is torch.sin: torch._dynamo.graph_break(); log.append('sin')
                return super().__torch_function__(func, types, args, kwargs)
        x, finish = x.as_subclass(T), lambda y: y.tolist()
        f = lambda x: torch.sin(x) + 1""",
    "mode_kept_across_a_break": """
        w = torch.ones(6, requires_grad=True)
        def f(x):
            mode = torch.no_grad(); torch._dynamo.graph_break()
            with mode: y = x * w
            return y.requires_grad, (x * w).requires_grad""",
    "mode_entered_under_another": """
        w = torch.ones(6, requires_grad=True)
        def f(x):
            mode = torch.enable_grad()
            with torch.no_grad():
                with mode: y = x * w
                return y + 1, (x * w).requires_grad""",
    "default_dtype_set_inside": """
        def f(x):
            torch.set_default_dtype(torch.float64); y = torch.ones(2) / 3
            torch.set_default_dtype(torch.float32)
            return y + 1""",
    "rate_written_to_an_optimizer": """
        optimizer = torch.optim.Adam([nn.Parameter(torch.ones(2))]); seen = optimizer.param_groups
        def f(x):
            optimizer.param_groups[0]['lr'] /= 2
            return x * optimizer.param_groups[0]['lr']""",
    "autocast_kept_across_two_breaks": """
        def f(x):
            mode = torch.autocast('cpu'); torch._dynamo.graph_break(); torch._dynamo.graph_break()
            with mode: return x[None] @ x[:, None]""",
    "autocast_bound_by_with": """
        def f(x):
            with torch.autocast('cpu') as mode: return x + 1, mode is None""",
    "setattr_gives_none": """
        f = lambda x: (x + 1, setattr(x, 'tag', 'a'))""",
    "buffer_made_inside": """
        layer = nn.Identity()
        def f(x):
            layer.last = nn.Buffer(x * 2)
            return layer.last + 1
        finish = lambda y: (y, list(layer.state_dict()))""",
    "data_assigned_another_shape": """
        table = torch.ones(2)
        def f(x):
            table.data = torch.cat([table, table])
            return x * table.sum() / len(table)""",
    "hook_reads_later_state": """
        gains = [1]
        x.requires_grad_()
        def f(x):
            (y := x * 2).register_hook(lambda gradient: gradient * gains[0])
            return y.sum()
        def finish(total):
            gains[0] += 1
            return torch.autograd.grad(total, x)""",
    "inference_tensor_written_outside": """
        with torch.inference_mode(): total = torch.zeros(6)
        f = lambda x: total.add_(x) * 1""",
}
