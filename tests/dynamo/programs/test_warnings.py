"""The program's filters see the warnings that they would see in eager, and no others."""

import random
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F

from tests.dynamo.programs.harness import scenario

CALLS = {
    "shapes_differ": lambda x: F.mse_loss(x[:, None], x),
    "implicit_dimension": F.softmax,
    "copy_of_a_tensor": torch.tensor,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_call_warns_as_in_eager(call, caplog):
    @scenario()
    def test(wrap):
        run, seen = wrap(lambda x: call(x * 2) + 1), []
        for action in ("ignore", "always", "error", "always"):
            with warnings.catch_warnings(record=True) as heard:
                warnings.filterwarnings(action, category=UserWarning)
                try:
                    seen.append(run(torch.arange(3.0)))
                except UserWarning as error:
                    seen.append(str(error))
            seen.append([str(w.message) for w in heard if w.category is UserWarning])
        return seen

    test(caplog)


def test_a_native_function_gives_no_warning_of_dynamos():
    torch._dynamo.utils.warn_once_cache.clear()
    draw = random.Random(0).getrandbits
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", UserWarning)
        torch.compile(lambda x: x * draw(3), backend="inductor_safe")(torch.ones(2))
    assert not [w for w in heard if w.category is UserWarning]


def test_another_threads_warning_is_not_held_back():
    @torch.library.custom_op("tests::warns_elsewhere", mutates_args=())
    def copied(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @copied.register_fake
    def _(x):
        thread = threading.Thread(target=warnings.warn, args=[f"number {len(given)}"])
        given.append(f"number {len(given)}")
        thread.start()
        thread.join()
        return torch.empty_like(x)

    given = []
    with pytest.warns(UserWarning, match="number") as heard:
        torch.compile(lambda x: copied(x) + 1, backend="inductor_safe")(torch.ones(2))
    assert [str(w.message) for w in heard if w.category is UserWarning] == given
