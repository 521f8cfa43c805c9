"""Whole pretrained models in float32. The sides share one copy of the weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tools.benchmark.suite import Call, Prepare, Wrap

GPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DINOV2 = "facebook/dinov2-small"
RESNET18, RESNET50 = "microsoft/resnet-18", "microsoft/resnet-50"

TOKENS = 64
SENTENCES = 8

Forward = Callable[..., Tensor]


def load(name: str, layers: int | None, dtype: torch.dtype = torch.float32) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModelForCausalLM if name in (GPT2, SMOLLM2) else transformers.AutoModel
    cut = {"num_hidden_layers": layers} if layers else {}
    return kind.from_pretrained(name, dtype=dtype, **cut)


def _tokens(rows: int) -> Tensor:
    return torch.randint(1000, 20000, (rows, TOKENS), generator=torch.Generator().manual_seed(0))


def _inputs(name: str) -> tuple[Tensor, ...]:
    if name != MINILM:
        return (_tokens(1),)
    mask = torch.arange(TOKENS) < TOKENS - 4 * torch.arange(SENTENCES)[:, None]
    return _tokens(SENTENCES) * mask, mask.long()


def logits(model: nn.Module, ids: Tensor) -> Tensor:
    return model(ids, use_cache=False).logits


def next_token_loss(model: nn.Module, ids: Tensor) -> Tensor:
    return F.cross_entropy(logits(model, ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def sentence_vectors(model: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    hidden = model(ids, attention_mask=mask).last_hidden_state
    return F.normalize((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), dim=1)


def contrastive_loss(model: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    queries, answers = sentence_vectors(model, ids, mask).chunk(2)
    return F.cross_entropy(queries @ answers.T * 20, torch.arange(len(queries)))


def inference(name: str, forward: Forward, layers: int | None = None) -> Prepare:
    model = load(name, layers)
    return lambda wrap: torch.no_grad()(partial(wrap(forward), model, *_inputs(name)))


def decoding(name: str, layers: int | None = None) -> Prepare:
    return decoding_of(load(name, layers), _tokens(1))


def decoding_of(model: Any, prompt: Tensor) -> Prepare:
    """The token after a prompt, with the static cache that `generate` uses when it compiles."""
    import transformers

    def next_logits(token: Tensor, cache: Any) -> Tensor:
        return model(token, past_key_values=cache, use_cache=True).logits

    @torch.no_grad()
    def prepare(wrap: Wrap) -> Call:
        cache = transformers.StaticCache(model.config, max_cache_len=2 * prompt.shape[1])
        token = next_logits(prompt, cache)[:, -1:].argmax(-1)
        step = wrap(next_logits)
        lengths = [layer.cumulative_length for layer in cache.layers]

        @torch.no_grad()
        def call() -> Any:
            result = step(token, cache)
            torch._foreach_sub_(lengths, 1)  # so that every call decodes the same position
            return result, [(layer.keys, layer.values) for layer in cache.layers]

        return call

    return prepare


def training(name: str, loss_of: Forward, layers: int | None = None) -> Prepare:
    return training_of(load(name, layers), loss_of, _inputs(name))


def training_of(model: nn.Module, loss_of: Forward, inputs: tuple[Tensor, ...]) -> Prepare:
    """The loss and its gradients, with dropout."""
    weights = list(model.train().parameters())

    def prepare(wrap: Wrap) -> Call:
        forward = wrap(loss_of)

        def call() -> Any:
            loss = forward(model, *inputs)
            return loss.detach(), torch.autograd.grad(loss, weights, allow_unused=True)

        return call

    return prepare


JOBS: dict[str, Callable[..., Prepare]] = {
    "distilgpt2_inference": partial(inference, GPT2, logits),
    "distilgpt2_decoding": partial(decoding, GPT2),
    "distilgpt2_training": partial(training, GPT2, next_token_loss),
    "minilm_inference": partial(inference, MINILM, sentence_vectors),
    "minilm_training": partial(training, MINILM, contrastive_loss),
    "smollm2_inference": partial(inference, SMOLLM2, logits),
    "smollm2_decoding": partial(decoding, SMOLLM2),
    "smollm2_training": partial(training, SMOLLM2, next_token_loss),
}
