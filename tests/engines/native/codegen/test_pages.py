"""Large results ask for huge pages, and keep eager's bits."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from inductor_safe.build import pages
from inductor_safe.testing import assert_same_bits
from tests.fusing import Fused, values


def flags_of_mapping(address):
    for mapping in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, end = (int(edge, 16) for edge in mapping.split()[0].split("-"))
        if start <= address < end:
            return mapping.partition("VmFlags:")[2].split()
    raise LookupError(address)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages here"
)
def test_large_results_of_kernels_and_products_are_advised():
    a, b = values(3000, 3), values(3, 3001)
    program = Fused(lambda a, b: (a @ b, a[:, :1] + b[0]), a, b)
    for result in program.program([a, b]):
        assert "hg" in flags_of_mapping(result.data_ptr() + result.nbytes // 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_products_that_write_into_our_memory(dtype):
    def fn(a, b, bias):
        stacked = (a.expand(2, -1, -1), b.expand(2, -1, -1))
        products = (a @ b, torch.addmm(bias, a, b, beta=0.5), torch.bmm(*stacked))
        return products, torch.baddbmm(bias + 1, *stacked, alpha=3)

    def operands(rows, columns):
        return (
            values(rows, 19, dtype=dtype),
            values(columns, 19, dtype=dtype).T,
            values(columns, dtype=dtype),
        )

    calls = ["addmm", "baddbmm"]  # the others are tuned
    program = Fused(fn, *operands(1500, 1501), dynamic=True, aten_calls=calls)
    assert program.program.wrapper.source.count("out=_huge(") == len(calls)
    for sizes in ((1500, 1501), (3, 5)):
        program.check(*operands(*sizes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize(("low", "high"), [(0, 9), (0, 200), (195, 205), (-3, 3)])
def test_an_embeddings_gradient_from_the_rows_in_use(dtype, index_dtype, low, high):
    grad = values(7, 37, 51, dtype=dtype).transpose(1, 2)
    grad[0, 0] = -0.0
    indices = torch.randint(low, high, (7, 51), dtype=index_dtype)
    for padding, by_frequency in ((-1, False), (2, False), (198, False), (0, high == 9)):
        arguments = (grad, indices, 200, padding, by_frequency)
        expected = torch.ops.aten.embedding_dense_backward(*arguments)
        assert_same_bits(pages.embedding_gradient(*arguments), expected)


FAULTS_OF_A_CALL = """
import resource, sys, torch
from inductor_safe.build import pages
pages.keep_room_for(int(sys.argv[1]))
def call():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    results = [bytearray(2**20) for _ in range(6)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print([call() for _ in range(4)][-1])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_freed_results_are_not_faulted_in_again():
    variables = {name: x for name, x in os.environ.items() if not name.startswith("MALLOC_")}
    commands = ([sys.executable, "-c", FAULTS_OF_A_CALL, str(size)] for size in (1, 2**20))
    without, with_room = (int(subprocess.check_output(x, env=variables)) for x in commands)
    assert with_room < 10 < without
