import pytest

from inductor_safe.cache.atomic import replacing
from inductor_safe.cache.files import read_sealed, write_sealed

pytestmark = pytest.mark.quick


def test_a_file_with_one_wrong_byte_is_not_read(tmp_path):
    file = tmp_path / "new" / "entry"
    assert read_sealed(file) is None
    write_sealed(file, b"content")
    assert read_sealed(file) == b"content"
    file.write_bytes(file.read_bytes().replace(b"content", b"contest"))
    assert read_sealed(file) is None


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    write_sealed(tmp_path / "entry", b"old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "entry") as staged:
        staged.write_bytes(b"half of the new")
        raise KeyboardInterrupt
    assert [read_sealed(path) for path in tmp_path.iterdir()] == [b"old"]
