"""Trains a head on a frozen body twice, uncompiled and compiled, and compares the weights."""

import torch
import torch.nn.functional as F
from torch import nn


def fine_tune(compile):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.LayerNorm(512)).requires_grad_(False)
    head = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, 4))
    optimizer = torch.optim.AdamW(head.parameters(), lr=1e-3)
    loss_of = compile(lambda x, labels: F.cross_entropy(head(body(x)), labels))
    step = compile(lambda: optimizer.step())
    for _ in range(30):
        x = torch.randn(64, 32)
        loss = loss_of(x, x[:, :4].argmax(1))
        loss.backward()
        step()
        optimizer.zero_grad()
    print(f"last loss {loss.item()!r}")
    return list(head.parameters())


eager = fine_tune(lambda function: function)
compiled = fine_tune(torch.compile(backend="inductor_safe"))
print("the weights have eager's bits:", all(map(torch.equal, eager, compiled)))
