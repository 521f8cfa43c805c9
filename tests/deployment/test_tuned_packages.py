"""A package carries plans for its example's sizes, and calls ATen wherever they may not hold."""

import pytest
import torch

import inductor_safe
from inductor_safe.deployment import provenance
from inductor_safe.errors import PackageError
from inductor_safe.testing import assert_same_bits
from tests.fusing import threads
from tests.kernels.planting import needs_avx2
from tests.kernels.test_sites import Residual
from tests.tuning import counting_calls, let_ours_win

pytestmark = needs_avx2


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, model, x = tmp_path_factory.mktemp("tuned"), Residual(), torch.randn(2, 16, 16, 18)
    exported = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.set_num_threads(torch.get_num_threads())  # which ends MKL's dynamic threading for good
    with pytest.MonkeyPatch.context() as monkeypatch:
        let_ours_win(monkeypatch, folder)
        path = inductor_safe.aoti_compile_and_package(exported, package_path=folder / "model.pt2")
    return path, model, x


@torch.no_grad()
def atens_calls(package, model, x):
    with counting_calls() as calls:
        actual = package(x)
    assert_same_bits(actual, model(x))
    return [name for name in calls.atens if "attention" not in name]


def test_plans_run_only_for_what_they_were_confirmed_for(built):
    path, model, x = built
    package = inductor_safe.aoti_load_package(path)
    assert atens_calls(package, model, x * 2) == []
    assert len(atens_calls(package, model, torch.randn(3, 16, 16, 18))) == 3
    shifted = torch.randn(x.numel() + 1)[1:].view(x.shape)
    assert atens_calls(package, model, shifted) == ["aten::convolution"]
    with threads(torch.get_num_threads() + 1):
        assert len(atens_calls(package, model, x)) == 3
    assert len(atens_calls(package, model, x / 0)) == 3


def test_constants_keep_their_place_in_a_cache_line_in_every_load(built):
    path, model, x = built
    packages = [inductor_safe.aoti_load_package(path) for _ in range(6)]
    assert not any(atens_calls(package, model, x) for package in packages)


def test_plans_stay_out_where_a_library_may_choose_otherwise(built, monkeypatch):
    path, model, x = built
    monkeypatch.setenv("MKL_CBWR", "AUTO")
    assert len(atens_calls(inductor_safe.aoti_load_package(path), model, x)) == 3


class Quantized(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bytes", torch.randint(-128, 128, (256, 256), dtype=torch.int8))
        self.register_buffer("nibbles", torch.randint(256, (256, 128), dtype=torch.uint8))
        self.register_buffer("pairs", torch.randn(4, 256, 2))
        self.up = torch.nn.ConvTranspose1d(256, 32, 3)

    def forward(self, x):
        x = (x @ self.bytes.t().float()).sin()
        x = torch.ops.aten._weight_int4pack_mm_for_cpu(x, self.nibbles, 64, self.pairs)
        return self.up(x.relu().t().expand(2, -1, -1).contiguous())


def test_quantized_weights_are_read_by_plans_and_else_converted_for_aten(monkeypatch, tmp_path):
    model, x = Quantized(), torch.randn(48, 256)
    exported = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.set_num_threads(torch.get_num_threads())
    let_ours_win(monkeypatch, tmp_path)
    path = inductor_safe.aoti_compile_and_package(exported, package_path=tmp_path / "model.pt2")
    package = inductor_safe.aoti_load_package(path)
    assert atens_calls(package, model, x * 2) == []
    assert len(atens_calls(package, model, torch.randn(50, 256))) == 3


def test_another_build_of_the_same_torch_release_is_refused(built, monkeypatch):
    facts = provenance.package_facts() | {"build of libtorch": "another"}
    monkeypatch.setattr(provenance, "package_facts", lambda: facts)
    with pytest.raises(PackageError, match="build of libtorch"):
        inductor_safe.aoti_load_package(built[0])
