"""Shows that a compiled graph does not give eager's bits. Needs only torch.

Run it as `python repro.py [backend]`. It exits with status 1 if it sees a difference.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import torch

# The graph goes here.
FORMAT_VERSION = 1
BACKEND = "inductor"
TENSORS = "repro.pt"
graph: Callable = tuple
# The graph ends here.


def load() -> dict:
    data = torch.load(Path(__file__).with_name(TENSORS), weights_only=True)
    if data["version"] != FORMAT_VERSION:
        sys.exit(f"{TENSORS} has format {data['version']}; this script reads {FORMAT_VERSION}")
    return data


def observe(run: Callable) -> dict:
    data = load()
    leaves, inputs = {}, list(data["inputs"])
    for i, is_leaf in data["needs_gradient"].items():
        leaves[i] = inputs[i].requires_grad_()
        inputs[i] = leaves[i] if is_leaf else leaves[i].clone()
    torch.set_rng_state(data["generator"])
    autocast = torch.autocast("cpu", data["autocast"], enabled=data["autocast"] is not None)
    try:
        with torch.set_grad_enabled(data["grad"]), autocast:
            outputs = run(*inputs)
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
        return {"error": type(error).__name__}
    seen: dict = {"error": None, "random state": torch.get_rng_state()}
    seen |= {f"input {i}": value for i, value in enumerate(inputs)}
    seen |= {f"output {i}": value for i, value in enumerate(outputs)}
    dense = {k: v for k, v in seen.items() if torch.is_tensor(v) and v.layout == torch.strided}
    homes = [value.untyped_storage().data_ptr() for value in dense.values() if value.numel()]
    seen["shared memory"] = [homes.index(home) for home in homes]
    for label, value in dense.items():
        steps = zip(value.shape, value.stride(), strict=True)
        seen[f"strides of {label}"] = [step for size, step in steps if size > 1]
    if seeds := data["seeds"]:
        roots = [[*outputs, *inputs][i] for i in seeds]
        found = torch.autograd.grad(roots, [*leaves.values()], [*seeds.values()], allow_unused=True)
        seen |= {f"gradient of input {i}": g for i, g in zip(leaves, found, strict=True)}
    return seen


def difference(got: object, want: object) -> str:
    if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
        return "" if repr(got) == repr(want) else f"eager {want!r}, compiled {got!r}"
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"eager {want.dtype}{list(want.shape)}, compiled {got.dtype}{list(got.shape)}"
    a, b = got.detach().to_dense(), want.detach().to_dense()
    if a.is_complex():
        a, b = torch.view_as_real(a.resolve_conj()), torch.view_as_real(b.resolve_conj())
    bad = a != b
    if a.is_floating_point():
        a, b = a.double(), b.double()
        bad = (bad | (a.signbit() != b.signbit())) & ~(a.isnan() & b.isnan())
    if not bad.any():
        return ""
    example = f"eager {b[bad][0].item()!r}, compiled {a[bad][0].item()!r}"
    return f"{int(bad.sum())} of {bad.numel()} elements differ; first: {example}"


def main() -> int:
    backend = sys.argv[1] if len(sys.argv) > 1 else BACKEND
    if backend not in torch.compiler.list_backends(exclude_tags=()):
        print(f"no backend named {backend!r} is installed; name one as the argument")
        return 2
    data = load()
    torch.set_num_threads(data["threads"])
    compiled = torch.compile(graph, backend=backend, dynamic=False, **data["compile_arguments"])
    want, got = observe(graph), observe(compiled)
    found = {label: difference(got.get(label), want[label]) for label in want}
    if found["error"]:
        found = {"error": found["error"]}
    for label, how in found.items():
        if how:
            print(f"{label}: {how}")
    differs = any(found.values())
    verdict = "differs from" if differs else "agrees with"
    print(f"{backend} {verdict} eager (torch {torch.__version__})")
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
