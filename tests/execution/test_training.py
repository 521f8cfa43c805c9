"""Whole training runs, with real kernels, end on eager's weights."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from inductor_safe.decisions import CompiledGraph, EagerGraph, listening
from inductor_safe.testing import assert_same_bits
from tests.capture.checks import assert_same_in_both

VOCABULARY, WIDTH, STEPS = 50, 32, 300


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 64, dropout=0.1, batch_first=True)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1] - 1)
        hidden = self.layer(self.embedding(tokens[:, :-1]), mask, is_causal=True)
        logits = F.linear(hidden, self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()), logits


def train(wrap, *, autocast, whole_step):
    torch.manual_seed(0)
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    forward = model if whole_step else wrap(model)

    def step(tokens):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss, _ = forward(tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    run = wrap(step) if whole_step else step
    for number in range(STEPS):
        run(torch.randint(VOCABULARY, (4, 9 + number % 7)))
        schedule.step()
    return model.state_dict(), torch.get_rng_state()


@pytest.mark.parametrize(("autocast", "whole_step"), [(False, True), (True, False)])
def test_a_language_model(autocast, whole_step):
    def wrap(function):
        return torch.compile(function, backend="inductor_safe", dynamic=True)

    with listening() as heard:
        actual = train(wrap, autocast=autocast, whole_step=whole_step)
    assert_same_bits(actual, train(lambda f: f, autocast=autocast, whole_step=whole_step))
    assert not [decision for decision in heard if isinstance(decision, EagerGraph)]
    roles = [decision.role for decision in heard if isinstance(decision, CompiledGraph)]
    assert 1 <= roles.count("backward") <= 3


@pytest.mark.parametrize("name", ["SGD", "Adam", "NAdam", "RMSprop", "Adafactor"])
def test_an_optimizer_inside_the_compiled_function(name):
    def run(wrap):
        weight = nn.Parameter(torch.randn(33, 33))
        optimizer = getattr(torch.optim, name)([weight], lr=0.01)

        def step(x):
            weight.grad = x.sin() * weight.detach()
            optimizer.step()

        step = wrap(step)
        for _ in range(5):
            step(torch.randn(33, 33))
        return weight

    assert_same_in_both(run)
