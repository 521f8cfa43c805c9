"""Streams of requests whose shapes keep changing, as a server or a training run meets them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tools.benchmark.models import GPT2, MINILM, RESNET18, SMOLLM2, load

Texts = dict[str, Tensor]

_BATCHES = (1, 1, 1, 2, 3, 4, 6, 8)


class Stream(NamedTuple):
    model: nn.Module  # `model.compile` turns a backend on
    serve: Callable[[Any], Any]
    requests: Sequence[Any]


def _padded(draw: Random, batch: int, shortest: int, longest: int, *, left: bool = False) -> Texts:
    """Texts of different lengths, as a tokenizer pads them."""
    lengths = torch.tensor([draw.randint(shortest, longest) for _ in range(batch)])
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    mask = mask.flip(1) if left else mask
    return {"input_ids": torch.randint(1000, 20000, mask.shape) * mask, "attention_mask": mask}


def _embedding(model: nn.Module, draw: Random, count: int) -> Stream:
    @torch.no_grad()
    def serve(texts: Texts) -> Tensor:
        mask = texts["attention_mask"][..., None]
        return F.normalize((model(**texts).last_hidden_state * mask).sum(1) / mask.sum(1), dim=1)

    return Stream(model, serve, [_padded(draw, draw.choice(_BATCHES), 4, 60) for _ in range(count)])


def embeddings(draw: Random) -> Stream:
    return _embedding(load(MINILM, None), draw, 450)


def embeddings_int8(draw: Random) -> Stream:
    model = torch.ao.quantization.quantize_dynamic(load(MINILM, None), {nn.Linear})
    return _embedding(model, draw, 300)


def embeddings_torchao(draw: Random) -> Stream:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model = load(MINILM, 3)
    quantize_(model, Int8DynamicActivationInt8WeightConfig())
    return _embedding(model, draw, 300)


def chat(draw: Random) -> Stream:
    model = load(SMOLLM2, 6)
    limits = {"min_new_tokens": 16, "max_new_tokens": 16, "pad_token_id": 0, "do_sample": False}

    def serve(prompts: Texts) -> Any:
        answer = model.generate(
            **prompts, **limits, output_logits=True, return_dict_in_generate=True
        )
        return answer.sequences, answer.logits

    prompts = [_padded(draw, draw.choice([1, 1, 1, 2, 4]), 8, 70, left=True) for _ in range(60)]
    return Stream(model, serve, prompts)


def fine_tuning(draw: Random) -> Stream:
    model = load(GPT2, 3).train()
    model.transformer.wte.requires_grad_(False)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4)

    def step(batch: Texts) -> Any:
        loss = model(**batch, labels=batch["input_ids"]).loss
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), norm

    batches = [_padded(draw, draw.choice([4, 4, 4, 4, 3]), 8, 40) for _ in range(45)]
    return Stream(model, step, batches)


def photos(draw: Random) -> Stream:
    model, side = load(RESNET18, None), partial(draw.randrange, 128, 257, 8)
    sizes = [(draw.choice([1, 1, 2]), 3, side(), side()) for _ in range(240)]
    return Stream(model, torch.no_grad()(lambda size: model(torch.rand(size)).pooler_output), sizes)


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden = [nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()]
        self.mean = nn.Sequential(*hidden, nn.Linear(64, 6))
        self.log_spread = nn.Parameter(torch.zeros(6))

    def forward(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        choices = torch.distributions.Normal(self.mean(seen), self.log_spread.exp())
        action = choices.sample()
        return action, choices.log_prob(action).sum(-1)


def small_policy(draw: Random) -> Stream:
    """There is little to win here. It shows whether compiling can be a loss."""
    model = Policy()
    serve = torch.no_grad()(lambda seen: [model(seen) for _ in range(20)])
    return Stream(model, serve, [torch.randn(draw.randint(1, 16), 17) for _ in range(600)])


STREAMS: dict[str, Callable[[Random], Stream]] = {
    build.__name__: build
    for build in (
        embeddings,
        chat,
        fine_tuning,
        photos,
        embeddings_int8,
        embeddings_torchao,
        small_policy,
    )
}
