"""The cache cannot be written, is damaged, or was filled by someone else."""

import errno
import os
import resource
import shutil
import sys
from pathlib import Path

import pytest

from inductor_safe.build import toolchain
from inductor_safe.host import environment
from tests.environment.runs import HEALTHY, plain_run

WRITES = ("os.mkdir", "os.rename", "os.symlink", "os.remove")


def with_writes_refused(code):
    """As the system would refuse them. Permission bits would not stop root."""
    cache = os.environ["TORCHINDUCTOR_CACHE_DIR"]

    def refuse(event, args):
        opens_to_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (opens_to_write or event in WRITES) and str(args[0]).startswith(cache):
            raise OSError(code, os.strerror(code), str(args[0]))

    sys.addaudithook(refuse)
    return plain_run()


def with_room_for(size):
    """Writes stop halfway, in the temporary folder too, as on a disk that fills up."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    return plain_run()


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
def test_an_unwritable_cache_still_fuses_and_says_why_it_is_slow(empty, code):
    empty.cache.mkdir()
    result = empty.run(with_writes_refused, code)
    assert (result.exact, result.fused) == (True, HEALTHY.fused)
    assert result.warnings
    assert all(os.strerror(code) in text and str(empty.ours) in text for text in result.warnings)
    assert not list(empty.cache.iterdir())
    assert empty.run() == HEALTHY


def test_a_read_only_cache_that_is_filled_is_used(warm):
    assert warm.run(with_writes_refused, errno.EROFS) == HEALTHY
    assert not warm.builds()


def test_a_disk_that_fills_up(warm):
    warm.forget("*.so", "*.pickle")
    result = warm.run(with_room_for, 500)
    assert result.exact
    assert [os.strerror(errno.EFBIG) in warning for warning in result.warnings] == [True]
    assert warm.run() == HEALTHY


@pytest.mark.parametrize("pattern", ["*.json", "*.so"], ids=["verdicts", "binaries"])
def test_a_truncated_file_is_made_anew(warm, pattern):
    warm.forget("*.pickle")  # with these, no verdict would be asked for
    halves = {path: path.read_bytes()[: path.stat().st_size // 2] for path in warm.files(pattern)}
    for path, half in halves.items():
        path.write_bytes(half)
    assert warm.run() == HEALTHY
    assert any(path.read_bytes() != half for path, half in halves.items())
    warm.builds()
    assert warm.run() == HEALTHY
    assert not warm.builds()


def as_another_version(templates):
    environment.templates_dir = lambda: Path(templates)
    return plain_run()


def as_another_cpu():
    cpu = environment.cpu() | {"model": "another"}
    environment.cpu = lambda: cpu
    return plain_run()


def test_binaries_of_another_version_are_not_loaded(empty, tmp_path):
    templates = shutil.copytree(environment.templates_dir(), tmp_path / "templates")
    with (templates / "runtime/kernel.h").open("a") as header:
        header.write("// another version\n")
    assert empty.run(as_another_version, str(templates)) == HEALTHY
    assert_nothing_is_reused(empty, "*.json", "*.pickle", "*.so")


def test_verdicts_and_programs_of_another_cpu_are_not_trusted(empty):
    assert empty.run(as_another_cpu) == HEALTHY
    assert_nothing_is_reused(empty, "*.json", "*.pickle")


def assert_nothing_is_reused(machine, *patterns):
    theirs = {pattern: machine.files(pattern) for pattern in patterns}
    assert machine.run() == HEALTHY
    assert {pattern: len(machine.files(pattern)) for pattern in patterns} == {
        pattern: 2 * len(files) for pattern, files in theirs.items()
    }


def test_binaries_for_other_vectors_are_kept_apart(monkeypatch):
    identities = set()
    for width in (16, 32, 64):
        monkeypatch.setattr(environment, "register_bytes", lambda width=width: width)
        identities.add(toolchain.identity())
    assert len(identities) == 3
