"""The package as users get it: built, installed outside the checkout, and run there."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

PROGRAM = """
import json, torch

def program(x):
    return x * 3 + 1

x = torch.randn(999)
compiled = torch.compile(program, backend="inductor_safe")  # by entry point, with no import

from inductor_safe import decisions
from inductor_safe.host import environment

with decisions.listening() as heard:
    exact = torch.equal(compiled(x), program(x))
kernels = [len(graph.kernels) for graph in heard]
print(json.dumps([exact, kernels, decisions.__file__, str(environment.templates_dir())]))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """A copy, since building writes into the tree."""
    leftovers = (".git", ".venv*", ".*_cache", "__pycache__", "*.egg-info", "dist")
    copy = shutil.copytree(ROOT, tmp_path / "checkout", ignore=shutil.ignore_patterns(*leftovers))
    shutil.rmtree(copy / "build", ignore_errors=True)
    return copy


def built(checkout, kind):
    run(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", cwd=checkout)
    (archive,) = (checkout / "dist").iterdir()
    return archive


def git_url(checkout):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All of it"]):
        run(*git, *command, cwd=checkout)
    return f"git+{checkout.as_uri()}"


def files_in(folder):
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in files if "__pycache__" not in path.parts}


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_an_installed_copy_runs_a_fused_kernel(source, checkout, tmp_path):
    site = tmp_path / "site"
    wanted = git_url(checkout) if source == "git" else built(checkout, source)
    if source == "sdist":
        with tarfile.open(wanted) as archive:
            packed = {Path(*Path(name).parts[1:]) for name in archive.getnames()}
        assert {x for x in files_in(checkout) - packed if not str(x).startswith(".")} == {
            Path("dist", wanted.name)
        }
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, wanted)

    names = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert names == {"inductor_safe", "bin"}
    assert [path.name for path in (site / "bin").iterdir()] == ["inductor-safe"]
    templates = {"codegen_templates" / path for path in files_in(checkout / "codegen_templates")}
    assert files_in(site / "inductor_safe") == files_in(checkout / "inductor_safe") | templates

    # With -S no .pth file is read: torch is at hand, and the editable checkout is not.
    libraries = [path for path in sys.path if path.endswith("-packages")]
    variables = {
        "PYTHONPATH": os.pathsep.join([str(site), *libraries]),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
    }
    printed = run(sys.executable, "-S", "-c", PROGRAM, cwd=tmp_path, env=os.environ | variables)
    exact, kernels, *homes = json.loads(printed)
    assert (exact, kernels) == (True, [1])
    assert all(Path(home).is_relative_to(site) for home in homes)
