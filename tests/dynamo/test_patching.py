"""Other backends see torch as it ships."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx

from tests.capture.checks import calls, compiled


def stock_graphs(function, *args):
    graphs = []
    torch.compile(function, backend=lambda graph, _: graphs.append(graph.code) or graph)(*args)
    return "\n".join(graphs)


def rewritten_by_dynamo(a, b):
    return torch.addcdiv(a, b, b, value=0.3)


def decomposed_dropout():
    with enable_python_dispatcher():
        return calls(make_fx(lambda x: F.dropout(x, 0.3))(torch.ones(3)).graph)


def test_dynamo_still_rewrites_for_other_backends():
    compiled(rewritten_by_dynamo)(torch.ones(3), torch.ones(3))
    assert "addcdiv" not in stock_graphs(rewritten_by_dynamo, torch.ones(3), torch.ones(3))


def test_other_backends_still_trace_an_optimizer_that_we_skipped():
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    compiled(lambda: optimizer.step())()
    assert "add_" in stock_graphs(lambda: optimizer.step())


def test_another_thread_is_unaffected_while_we_trace():
    seen = []

    @torch._dynamo.nonstrict_trace
    def look_around(x):
        def look():
            seen.append((torch._dynamo.config.enable_dynamo_decompositions, decomposed_dropout()))

        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        return x + 1

    compiled(lambda x: look_around(x), dynamic=True)(torch.ones(3))
    assert len(seen) == 2  # under Dynamo, and under the recorder
    assert all(decomposes and "native_dropout.default" in ops for decomposes, ops in seen)


def test_ctrl_c_under_dynamo_leaves_no_patch_active():
    @torch._dynamo.nonstrict_trace
    def interrupt(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compiled(lambda x: interrupt(x))(torch.ones(3))
    assert torch._dynamo.config.enable_dynamo_decompositions
    assert "addcdiv" not in stock_graphs(rewritten_by_dynamo, torch.ones(3), torch.ones(3))
