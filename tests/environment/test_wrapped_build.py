"""Inductor's build under the engine that wraps it, and caches that travel on either engine."""

import os
import shutil

import pytest
import torch
from torch._inductor import config

from tests.environment.runs import HEALTHY, agree, observed, ours, plain_run, program

UNSAFE = {
    "cpp.enable_unsafe_math_opt_flag": True,
    "cpp.enable_floating_point_contract_flag": "fast",
}


def beside_unsafe_stock():
    # Inductor read CXX when it was imported.
    compiler = {"cpp.cxx": (os.environ["CXX"],), "cpp.vec_isa_ok": True}
    with config.patch(UNSAFE | compiler):
        result = plain_run()
        torch.compiler.reset()
        args = torch.randn(2, 999)
        with config.patch(cpp_cache_precompile_headers=False):
            return result, agree([torch.compile(program)(*args)], [program(*args)])


def test_fast_math_is_stripped_from_our_commands_and_from_no_others(warm):
    flags = "-ffast-math -ffp-contract=fast"
    result, stock_is_exact = warm.run(
        beside_unsafe_stock, INDUCTOR_SAFE_ENGINE="inductor", CXXFLAGS=flags
    )
    assert (result, stock_is_exact) == (HEALTHY, False)
    commands = [line.split() for line in warm.builds()]
    own = [words for words in commands if any("codegen_templates" in word for word in words)]
    assert own and any("-ffp-contract=fast" in words for words in commands)
    for words in own:
        assert {"-fno-fast-math", "-ffp-contract=off"} <= set(words)
        unsafe = {
            "-ffast-math",
            "-funsafe-math-optimizations",
            "-fno-signed-zeros",
            flags.split()[1],
        }
        assert not unsafe & set(words)


def run_and_save():
    return plain_run(), torch.compiler.save_cache_artifacts()[0]


def load_and_run(artifacts):
    kinds = torch.compiler.load_cache_artifacts(artifacts).artifacts["inductor_safe"]
    return observed(ours()), {key.partition("/")[0].partition("_")[0] for key in kinds}


@pytest.mark.parametrize("engine", ["native", "inductor"])
def test_artifacts_fill_an_empty_cache_that_then_needs_no_compiler(warm, engine):
    shutil.rmtree(warm.ours / "graphs")
    result, artifacts = warm.run(run_and_save, INDUCTOR_SAFE_ENGINE=engine)
    assert result == HEALTHY
    shutil.rmtree(warm.cache)
    slim = {"CXX": "", "PATH": str(warm.cache)}
    result, folders = warm.run(load_and_run, artifacts, INDUCTOR_SAFE_ENGINE=engine, **slim)
    assert result == HEALTHY
    assert {"graphs", "verdicts", "compilers"} < folders


@pytest.mark.quick
@pytest.mark.parametrize(("key", "content"), [("../outside", b"Fx"), ("link", b"L../outside")])
def test_an_artifact_stays_inside_the_cache(key, content, tmp_path, monkeypatch):
    from inductor_safe.cache.artifacts import CachedFile

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with pytest.raises(ValueError, match="outside the cache folder"):
        CachedFile(key, content).populate_cache()
    assert not list(tmp_path.iterdir())
