"""The cache is its owner's alone, and keeps to its limit."""

import os
import stat
import tempfile
import warnings
from importlib.machinery import PathFinder

import pytest
import torch

from inductor_safe.cache import cache_folder
from inductor_safe.cache.files import read_sealed, write_sealed
from inductor_safe.cli import main
from inductor_safe.errors import SettingError
from inductor_safe.host import environment
from tests.fusing import compiled

pytestmark = pytest.mark.quick

KIB = 1024


@pytest.fixture
def folder(monkeypatch):
    """Below no folder of pytest's, which would keep everyone else out whatever we do."""
    with tempfile.TemporaryDirectory() as above:
        os.chmod(above, 0o755)
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", above)
        yield cache_folder.chosen()


def test_it_is_made_for_its_owner_whatever_the_umask(folder):
    before = os.umask(0)
    try:
        compiled(lambda x: x.neg() * 2, torch.randn(9))
    finally:
        os.umask(before)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    loaded = [path for path in folder.rglob("*") if path.suffix in (".so", ".pickle", ".json")]
    assert len({path.suffix for path in loaded}) == 3
    assert not any(path.stat().st_mode & 0o022 for path in loaded)


def test_a_script_beside_it_cannot_import_it_in_place_of_the_package(folder):
    folder.mkdir()
    assert PathFinder.find_spec("inductor_safe", [str(folder.parent)]) is None


@pytest.mark.parametrize("name", ["inductor_safe", "inductor-safe"])
def test_clearing_it_spares_our_source_beside_it(folder, name):
    (folder.parent / name).mkdir()
    (source := folder.parent / name / "backend.py").touch()
    assert main(["cache", "clear"]) == 0
    assert source.exists()


@pytest.mark.parametrize("opened", ["above", "folder"])
def test_a_folder_that_others_can_write_is_not_used(folder, opened):
    folder.mkdir(mode=0o755)
    (folder.parent if opened == "above" else folder).chmod(0o777)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (private,) = {environment.cache_dir() for _ in range(2)}
    assert ["other users can write" in str(warning.message) for warning in caught] == [True]
    assert not private.is_relative_to(folder.parent)
    assert stat.S_IMODE(private.stat().st_mode) == 0o700


def test_a_sticky_folder_above_is_as_good_as_a_private_one(folder):
    folder.parent.chmod(0o1777)
    assert environment.cache_dir() == folder


def test_a_file_that_others_can_write_is_not_read(folder):
    write_sealed(folder / "entry", b"content")
    folder.chmod(0o755)
    assert read_sealed(folder / "entry") == b"content"
    (folder / "link").symlink_to("entry")
    (folder / "entry").chmod(0o666)
    assert read_sealed(folder / "entry") is read_sealed(folder / "link") is None


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_of_another_users_is_not_read(folder):
    write_sealed(folder / "entry", b"content")
    os.chown(folder / "entry", 12345, -1)
    assert read_sealed(folder / "entry") is None


def test_what_was_used_least_recently_goes_first(folder, monkeypatch):
    monkeypatch.setenv("INDUCTOR_SAFE_CACHE_MIB", "1")
    for number in range(9):
        write_sealed(folder / str(number), bytes(100 * KIB))
        os.utime(folder / str(number), (number, number))
    (folder / "link").symlink_to("1")
    assert read_sealed(folder / "0")
    write_sealed(folder / "new", bytes(200 * KIB))
    assert {path.name for path in folder.iterdir()} == {*"0345678", "new"}
    assert cache_folder.size(folder) <= 1024 * KIB


def test_a_limit_that_is_no_number(monkeypatch, capsys):
    monkeypatch.setenv("INDUCTOR_SAFE_CACHE_MIB", "1G")
    with pytest.raises(SettingError, match="INDUCTOR_SAFE_CACHE_MIB='1G'"):
        cache_folder.settings.read()
    assert main(["cache"]) == 2


def test_the_command_shows_and_clears_it(folder, capsys):
    write_sealed(folder / "graphs" / "entry", bytes(3072 * KIB))
    (folder.parent / "stocks").touch()
    assert main(["cache"]) == 0
    assert capsys.readouterr().out == f"{folder}\n3.0 MiB of at most 2048 MiB\n"
    assert main(["cache", "clear"]) == 0
    assert "0.0 MiB" in capsys.readouterr().out
    assert sorted(path.name for path in folder.parent.rglob("*")) == [folder.name, "stocks"]
