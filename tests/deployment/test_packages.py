"""Packages for AOTInductor. Most tests use the one that docs/deployment.md builds."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import inductor_safe
from inductor_safe.cache import cache_folder
from inductor_safe.deployment import copies, making, provenance
from inductor_safe.errors import PackageError, SettingError
from inductor_safe.testing import assert_same_bits

PAGE = Path(__file__).parents[2] / "docs" / "deployment.md"


def run_without_us(script, folder, **variables):
    """In a process that has no compiler, and cannot import this package."""
    blocked = "import runpy, sys; sys.modules['inductor_safe'] = None; runpy.run_path(sys.argv[1])"
    slim = {"PATH": str(folder), "CXX": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    slim |= {"TORCHINDUCTOR_CACHE_DIR": str(folder / "empty")}
    command = [sys.executable, "-c", blocked, script]
    subprocess.run(command, cwd=folder, env=os.environ | slim | variables, check=True)


@pytest.fixture(scope="module")
def documented(tmp_path_factory):
    """The folder in which the page's commands ran, and what they printed."""
    folder, page = tmp_path_factory.mktemp("deployment"), PAGE.read_text()
    for code, name in re.findall(r"```\w+\n((?:#|//) (\w+\.\w+)\n.*?)```", page, re.DOTALL):
        (folder / name).write_text(code)
    (folder / "examples").symlink_to(PAGE.parents[1] / "examples")
    (commands,) = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-ec", commands], cwd=folder, env=os.environ | path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folder, done.stdout


def test_a_cpp_program_gets_eagers_bits(documented):
    verdict, eager, from_cpp = (line.split()[-1] for line in documented[1].splitlines())
    assert (verdict, float.fromhex(eager)) == ("True", float.fromhex(from_cpp))


def test_torchs_loader_needs_neither_us_nor_a_compiler(documented):
    run_without_us("serve.py", documented[0])


def test_torchs_python_loader_opens_it_too(documented):
    model = torch._inductor.aoti_load_package(str(documented[0] / "scorer.pt2"))
    for x, expected in torch.load(documented[0] / "answers.pt"):
        assert_same_bits(model(x), expected)


def ops_called(model, x):
    with torch.profiler.profile() as profile:
        model(x)
    return {event.name for event in profile.events()}


def test_kernels_take_the_calls_that_they_can_and_aten_the_rest(documented):
    with torch.inference_mode():
        model = inductor_safe.aoti_load_package(documented[0] / "scorer.pt2")
    for x, expected in torch.load(documented[0] / "answers.pt"):
        assert_same_bits(model(x), expected)
        assert ("aten::softmax" in ops_called(model, x)) == (len(x) == 1)
    assert "aten::softmax" in ops_called(model, torch.randn(37, 8).t())
    with pytest.raises(RuntimeError, match="dimension 1 of x must be 37"):
        model(torch.randn(8, 36))
    with pytest.raises(RuntimeError, match=r"x must be a dense torch\.float32"):
        model(torch.randn(8, 37).double())


def test_kernels_stand_aside_where_eager_is_no_longer_the_same(documented):
    model = inductor_safe.aoti_load_package(documented[0] / "scorer.pt2")
    x, expected = torch.load(documented[0] / "answers.pt")[1]
    with torch.autocast("cpu"):
        assert_same_bits((model(x), model(x.t().contiguous().t()).dtype), (expected, x.dtype))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert "aten::softmax" in ops_called(model, x)
    assert "aten::softmax" in ops_called(model, x.clone().requires_grad_())
    torch.set_default_dtype(torch.float64)
    try:
        assert "aten::softmax" in ops_called(model, x)
    finally:
        torch.set_default_dtype(torch.float32)


UNDER_ANOTHER_EAGER = """
import torch
model = torch._C._aoti.AOTIModelPackageLoader("scorer.pt2", "model", False, 1, -1)
with torch.profiler.profile() as profile:
    model.run([torch.randn(8, 37)])
assert "aten::softmax" in {event.name for event in profile.events()}
"""


@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="none is lower")
def test_so_they_do_under_torchs_loader_with_another_capability(documented):
    (documented[0] / "other.py").write_text(UNDER_ANOTHER_EAGER)
    run_without_us("other.py", documented[0], ATEN_CPU_CAPABILITY="default")


def with_record(package, change):
    changed = io.BytesIO()
    with zipfile.ZipFile(package) as source, zipfile.ZipFile(changed, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("_metadata.json"):
                metadata = json.loads(content)
                record = change(json.loads(metadata.pop(provenance.METADATA_KEY)))
                metadata |= {provenance.METADATA_KEY: json.dumps(record)} if record else {}
                content = json.dumps(metadata)
            target.writestr(name, content)
    return changed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda record: record | {"facts": record["facts"] | {"CPU capability": "VSX"}},
            "CPU capability: built for 'VSX', but here it is",
        ),
        (
            lambda record: record | {"facts": {"TORCH_LINEAR_FLATTEN_3D": "1"}},
            "TORCH_LINEAR_FLATTEN_3D: built for '1'",
        ),
        (lambda record: record | {"format": 99}, "has format 99"),
        (lambda record: None, "was not made by inductor_safe"),
    ],
)
def test_a_package_for_another_eager_is_refused(documented, change, message):
    with pytest.raises(PackageError, match=message):
        inductor_safe.aoti_load_package(with_record(documented[0] / "scorer.pt2", change))


def test_a_package_with_one_wrong_bit_is_refused(documented):
    content = bytearray((documented[0] / "scorer.pt2").read_bytes())
    content[content.index(b"\x7fELF") + 5000] ^= 1
    with pytest.raises(PackageError, match=r"is damaged: .*\.so does not match its checksum"):
        inductor_safe.aoti_load_package(io.BytesIO(content))


def test_constants_with_other_strides_or_offsets_give_eagers_bits(tmp_path):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.randn(8, 19), requires_grad=False)

        def forward(self, x):
            return (x * self.scale + 1).softmax(-1)

    model, x = Scaled(), torch.randn(8, 19)
    path = inductor_safe.aoti_compile_and_package(torch.export.export(model, (x,)))
    assert not Path(path).is_relative_to(cache_folder.chosen())  # where it could be evicted
    package = inductor_safe.aoti_load_package(shutil.move(path, tmp_path))
    turned, inner = torch.randn(19, 8).t(), torch.randn(999, 8, 19)[7]
    for scale, is_fused in ((turned, False), (inner, True), (torch.randn(19).expand(8, 19), False)):
        model.scale.data = scale
        package.load_constants(model.state_dict(), check_full_update=True)
        assert_same_bits(package(x), model(x))
        assert ("aten::softmax" not in ops_called(package, x)) == is_fused
    package.load_constants({"scale": torch.randn(8, 19).double()}, check_full_update=True)
    with pytest.raises(RuntimeError, match=r"a loaded constant is Double\[8, 19\]"):
        package(x)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, *, scale):
        self.total += x.sum()
        return {"kept": x[x > 0] * scale + self.total, "nothing": None}


def test_a_program_that_cannot_be_fused_still_keeps_eagers_bits_and_state():
    model, file = Counter(), io.BytesIO()
    exported = torch.export.export(model, (torch.randn(37),), {"scale": 0.3})
    with pytest.warns(RuntimeWarning, match="this package fuses nothing"):
        inductor_safe.aoti_compile_and_package(exported, package_path=file)
    loaded = inductor_safe.aoti_load_package(file)
    for x in torch.randn(3, 37):
        assert_same_bits(loaded(x, scale=0.3), model(x, scale=0.3))
    with pytest.raises(PackageError, match=r"exported for scale=0\.3, not 0\.5"):
        loaded(x, scale=0.5)


class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(9999))
        start = torch.randn(1 + 5 * 7).untyped_storage()[4:]  # as if mapped from a file
        self.register_buffer("table", torch.empty(0).set_(start, 0, (5, 7)))

    def forward(self, x):
        self.total += x * 2
        return self.total + x, self.table[:, :3]


@pytest.mark.filterwarnings("error:this package fuses nothing")
def test_a_package_that_writes_to_its_state_and_returns_a_view_of_it():
    model, file = Memory(), io.BytesIO()
    assert copies.as_constant(model.table).storage_offset() == 1
    assert copies.placed_copy(model.table).data_ptr() % 64 == 4
    inductor_safe.aoti_compile_and_package(
        torch.export.export(model, (torch.randn(9999),)), package_path=file
    )
    loaded = inductor_safe.aoti_load_package(file)
    for flushes, x in zip((False, True, False), torch.randn(3, 9999) * 1e-39, strict=True):
        torch.set_flush_denormal(flushes)
        try:
            actual, expected = loaded(x), model(x)
        finally:
            torch.set_flush_denormal(False)
        assert_same_bits(actual, expected)
        assert actual[1].stride() == (7, 1)
        actual[1].zero_()  # it is the caller's own
    model.table = model.total[:35].view(5, 7)
    with pytest.raises(PackageError, match="writes to total, which shares memory with table"):
        inductor_safe.aoti_compile_and_package(torch.export.export(model, (x,)))


def test_a_package_that_differs_is_not_written(documented, tmp_path, monkeypatch):
    class Other(torch.nn.Module):
        def forward(self, x):
            return x[:, :19] + 1

    built = (documented[0] / "scorer.pt2").read_bytes()
    monkeypatch.setattr(making, "_build", lambda *_: [])
    monkeypatch.setattr(making, "package_aoti", lambda path, _: Path(path).write_bytes(built))
    exported = torch.export.export(Other(), (torch.randn(8, 37),))
    with pytest.raises(PackageError, match=r"differs from eager(.|\n)*output 0"):
        inductor_safe.aoti_compile_and_package(exported, package_path=tmp_path / "other.pt2")
    assert not list(tmp_path.iterdir())


def test_bad_arguments_are_named(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    make, exported = inductor_safe.aoti_compile_and_package, torch.export.export
    plain = exported(torch.nn.ReLU(), (torch.randn(3),))
    with pytest.raises(PackageError, match=r"expected a result of torch\.export"):
        make(torch.nn.ReLU())
    with pytest.raises(PackageError, match=r"must end in \.pt2"):
        make(plain, package_path=tmp_path / "model.so")
    with pytest.raises(SettingError, match="enable_unsafe_math_opt_flag"):
        make(plain, inductor_configs={"cpp.enable_unsafe_math_opt_flag": True})
    with pytest.raises(PackageError, match="cannot hold cond"):
        make(exported(Branching(), (torch.randn(3),)))
    (tmp_path / "text.pt2").write_text("text")
    with pytest.raises(PackageError, match=r"no \.pt2 package"):
        inductor_safe.aoti_load_package(tmp_path / "text.pt2")


def test_a_lone_layer_with_changing_sizes_and_weights_at_an_odd_address(tmp_path):
    layer, x = torch.nn.Linear(512, 100), torch.randn(3, 512)
    memory = torch.zeros(6 + layer.weight.nbytes, dtype=torch.uint8).untyped_storage()[6:]
    layer.weight.data = torch.empty(0).set_(memory, 0, (100, 512)).copy_(layer.weight.data)
    exported = torch.export.export(layer, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    path = inductor_safe.aoti_compile_and_package(exported, package_path=tmp_path / "layer.pt2")
    for model in [inductor_safe.aoti_load_package(path) for _ in range(2)]:
        for rows in (x[:1], x):
            assert_same_bits(model(rows), layer(rows).detach())


def test_a_damaged_end_of_the_archive_is_refused_or_does_no_harm(documented, tmp_path):
    whole, file = (documented[0] / "scorer.pt2").read_bytes(), tmp_path / "damaged.pt2"
    (x, expected), *_ = torch.load(documented[0] / "answers.pt")
    refusals = 0
    for place in range(whole.rindex(b"PK\x01\x02"), len(whole), 3):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 0x40]) + whole[place + 1 :])
        try:
            assert_same_bits(inductor_safe.aoti_load_package(file)(x), expected)
        except PackageError:
            refusals += 1
    assert refusals > 20
