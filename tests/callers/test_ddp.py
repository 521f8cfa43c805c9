"""Two processes that train one model, over gloo on the loopback interface."""

import datetime
import socket

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.callers.checks import assert_same_when_compiled, maybe_compiled
from tests.callers.test_torch_features import TRAINING, Block, train

# Each block fills a bucket, so that Dynamo cuts the graph between them.
WIDTH, BUCKET_MIB = 515, 1


class Stack(nn.ModuleList):
    """Under `nn.Sequential`, Dynamo would compile each block apart and have nothing to cut."""

    def forward(self, x):
        for block in self:
            x = block(x)
        return x


def worker(rank, meeting_place):
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", meeting_place, patience, world_size=2, rank=rank)
    for compile_outside in (True, False):

        def run(compiling, compile_outside=compile_outside):
            model = Stack(Block(WIDTH) for _ in range(3))
            inner = maybe_compiled(model, compiling and not compile_outside)
            parallel = DistributedDataParallel(inner, bucket_cap_mb=BUCKET_MIB)
            torch.manual_seed(rank)
            return train(model, maybe_compiled(parallel, compiling and compile_outside), WIDTH)

        torch.compiler.reset()
        roles = [graph.role for graph in assert_same_when_compiled(run, *TRAINING)]
        assert roles.count("forward") == 3
    dist.destroy_process_group()


def test_each_rank_ends_with_the_weights_that_eager_gives(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    torch.multiprocessing.spawn(worker, ((tmp_path / "store").as_uri(),), nprocs=2)
