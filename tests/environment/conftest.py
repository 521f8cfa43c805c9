import shlex
import shutil

import pytest

from inductor_safe.build import toolchain
from tests.environment.runs import HEALTHY, Machine

SCRIPT = """#!/bin/sh
if [ "$1" != --version ]; then
  echo "$*" >> "$BUILD_LOG"
  eval "$FAULT"
fi
exec {} "$@"
"""


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    """One file for good and bad runs, since the cache is keyed by the compiler."""
    path = tmp_path_factory.mktemp("compiler") / "c++"
    path.write_text(SCRIPT.format(shlex.quote(toolchain.compiler())))
    path.chmod(0o755)
    return path


@pytest.fixture(scope="session")
def filled_cache(tmp_path_factory, compiler):
    machine = Machine(tmp_path_factory.mktemp("filled"), compiler)
    assert machine.run() == HEALTHY
    return machine.cache


@pytest.fixture
def empty(tmp_path, compiler):
    """A machine on which nothing has run."""
    machine = Machine(tmp_path, compiler)
    yield machine
    for run in machine.runs:
        run.process.kill()
        run.process.join()


@pytest.fixture
def warm(empty, filled_cache):
    """A machine on which the program has run."""
    shutil.copytree(filled_cache, empty.cache, symlinks=True)
    return empty
