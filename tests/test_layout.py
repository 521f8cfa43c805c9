"""The shape of the package. `lint-imports` holds the direction of its dependencies."""

import ast
from collections import Counter

import pytest

from inductor_safe import environment

pytestmark = pytest.mark.quick

MODULES = sorted(environment.PACKAGE.rglob("*.py"))


def repeated(names):
    return [name for name, count in Counter(names).items() if count > 1]


def test_no_two_modules_share_a_name():
    assert not repeated(path.name for path in MODULES if path.name != "__init__.py")


def test_no_two_classes_share_a_name():
    statements = (node for path in MODULES for node in ast.parse(path.read_text()).body)
    assert not repeated(node.name for node in statements if isinstance(node, ast.ClassDef))
