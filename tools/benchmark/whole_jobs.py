"""Jobs of the sizes that CPUs serve. Models are cut to a few layers that exceed the caches."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tools.benchmark.models import GPT2, MINILM, SMOLLM2, decoding_of, load, logits, training_of
from tools.benchmark.suite import Call, Prepare, Wrap


class Served(nn.Module):
    """A model and the way it is called, as one module, so that stock can freeze its weights."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *args: Any) -> Any:
        return self.call(self.model, *args)


def tokens(rows: int, length: int) -> Tensor:
    return torch.randint(1000, 20000, (rows, length), generator=torch.Generator().manual_seed(0))


def _inference(model: nn.Module, call: Callable[..., Any], *args: Any) -> Prepare:
    return lambda wrap: torch.no_grad()(partial(wrap(Served(model, call).eval()), *args))


def sentence_vectors(model: nn.Module, ids: Tensor) -> Tensor:
    return F.normalize(model(ids).last_hidden_state.mean(1), dim=1)


def contrastive_loss(model: nn.Module, ids: Tensor) -> Tensor:
    queries, answers = sentence_vectors(model, ids).chunk(2)
    return F.cross_entropy(queries @ answers.T * 20, torch.arange(len(queries)))


def _embedding(rows: int, length: int) -> Prepare:
    return _inference(load(MINILM, None), sentence_vectors, tokens(rows, length))


def _prompt(name: str, layers: int, length: int, dtype: torch.dtype = torch.float32) -> Prepare:
    return _inference(load(name, layers, dtype), logits, tokens(1, length))


def _resnet18() -> Prepare:
    """Its weights are random, which makes no difference to its speed."""
    import transformers

    torch.manual_seed(0)
    shape = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = transformers.ResNetModel(transformers.ResNetConfig(**shape))
    return _inference(model, lambda model, x: model(x).pooler_output, torch.randn(1, 3, 224, 224))


def _adamw_step() -> Prepare:
    """For the weights of one layer of a small transformer, and with a schedule."""

    def prepare(wrap: Wrap) -> Call:
        torch.manual_seed(0)
        weights = list(nn.TransformerEncoderLayer(512, 8).parameters())
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizer = torch.optim.AdamW(weights)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        step = wrap(lambda: optimizer.step())

        def call() -> Any:
            step()
            schedule.step()
            return weights

        return call

    return prepare


# Their weights never change, so they are measured with freezing too.
FROZEN_JOBS: dict[str, Callable[[], Prepare]] = {
    "minilm_one_query": partial(_embedding, 1, 14),
    "minilm_batch": partial(_embedding, 8, 64),
    "distilgpt2_prompt": partial(_prompt, GPT2, 3, 48),
    "smollm2_decode_one": lambda: decoding_of(load(SMOLLM2, 6), tokens(1, 32)),
    "smollm2_decode_eight": lambda: decoding_of(load(SMOLLM2, 6), tokens(8, 32)),
    "smollm2_prompt_bfloat16": partial(_prompt, SMOLLM2, 6, 32, torch.bfloat16),
    "resnet18": _resnet18,
}
JOBS: dict[str, Callable[[], Prepare]] = {
    **FROZEN_JOBS,
    "minilm_gradients": lambda: training_of(load(MINILM, 3), contrastive_loss, (tokens(8, 24),)),
    "adamw_step": _adamw_step,
}
