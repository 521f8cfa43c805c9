"""Real models with their pretrained weights, cut to a few layers."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

from inductor_safe.decisions import KernelDeclined, ProductChoice
from tests.tuning import never_wait
from tools.comparison import compare

pytestmark = [pytest.mark.models, pytest.mark.usefixtures("tuned", "no_waiting")]

GPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESNET = "microsoft/resnet-50"

INFERENCE = {"inference"}
TRAINING = {"forward", "backward"}


@pytest.fixture
def no_waiting(monkeypatch):
    never_wait(monkeypatch)


def case(roles, fullgraph=True, **compile_options):
    """Everything observable is eager's, and the model is one graph that runs kernels of ours."""

    def as_test(build):
        @functools.wraps(build)
        def test():
            counters.clear()
            outcome = compare(build, fullgraph=fullgraph, **compile_options)
            assert outcome.difference is None
            assert not outcome.eager_raised
            assert not outcome.eager_graphs
            assert {graph.role for graph in outcome.compiled_graphs} == roles
            assert all(graph.kernels for graph in outcome.compiled_graphs)
            assert not counters["graph_break"]
            choices = [x for x in outcome.decisions if isinstance(x, ProductChoice)]
            # On some CPUs, eager's products of 16 bits have an order that we do not follow.
            assert any(x.method for x in choices) or not any("float32" in x.name for x in choices)
            # A product declines a denormal, or its first zeros, which real gradients hold. Which
            # products are ours depends on the CPU. No fused kernel may decline.
            ours = {x.name for x in choices if x.method}
            declined = {x.kernel for x in outcome.decisions if isinstance(x, KernelDeclined)}
            assert declined <= ours
            assert len(declined) <= (len(ours) // 2 if roles == TRAINING else 0)

        return test

    return as_test


def _load(kind, name, dtype=torch.float32, **overrides):
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype=dtype, **overrides)


def _tokens(batch, length):
    return torch.randint(1000, 20000, (batch, length))


def _padded(batch, length):
    """Token ids and a mask in which each row is two tokens shorter than the last."""
    mask = torch.arange(length) < length - 2 * torch.arange(batch)[:, None]
    return _tokens(batch, length) * mask, mask.long()


class _Job(nn.Module):
    """A model and the way it is called, as one module, so that its state is compared too."""

    def __init__(self, model, call, train=False):
        super().__init__()
        self.model, self.call = model, call
        self.train(train).requires_grad_(train)

    def forward(self, *args):
        return self.call(self.model, *args)


def _logits(model, ids):
    return model(ids, use_cache=False).logits


def _lm_loss(model, ids):
    logits = model(ids, use_cache=False).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())


def _sentence_vectors(model, ids, mask):
    hidden = model(ids, attention_mask=mask).last_hidden_state
    return F.normalize((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), dim=1)


@case(INFERENCE)
def test_gpt2_inference_float32():
    return _Job(_load("AutoModelForCausalLM", GPT2, n_layer=2), _logits), (_tokens(2, 19),)


@case(TRAINING, fullgraph=False)
def test_gpt2_training_with_dropout():
    model = _load("AutoModelForCausalLM", GPT2, n_layer=1)
    return _Job(model, _lm_loss, train=True), (_tokens(2, 13),)


@case(INFERENCE, fullgraph=False, dynamic=True)
def test_minilm_embeddings_over_several_lengths():
    model = _load("AutoModel", MINILM, num_hidden_layers=2)
    return _Job(model, _sentence_vectors), [_padded(3, n) for n in (7, 16, 37, 130)]


@case(TRAINING)
def test_minilm_training_under_autocast():
    def contrastive_loss(model, ids, mask):
        with torch.autocast("cpu", torch.bfloat16):
            queries, answers = _sentence_vectors(model, ids, mask).chunk(2)
            return F.cross_entropy(queries @ answers.T * 20, torch.arange(len(queries)))

    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = _load("AutoModel", MINILM, num_hidden_layers=1, **no_dropout)
    return _Job(model, contrastive_loss, train=True), _padded(4, 21)


@case(INFERENCE)
def test_smollm_inference_bfloat16():
    model = _load("AutoModelForCausalLM", SMOL, torch.bfloat16, num_hidden_layers=2)
    return _Job(model, _logits), (_tokens(1, 23),)


@case(TRAINING)
def test_smollm_training_float32():
    model = _load("AutoModelForCausalLM", SMOL, num_hidden_layers=1)
    return _Job(model, _lm_loss, train=True), (_tokens(2, 17),)


def _resnet(train):
    model = _load("AutoModel", RESNET)
    model.encoder.stages = model.encoder.stages[:2]
    for stage in model.encoder.stages:
        stage.layers = stage.layers[:1]
    return _Job(model, lambda model, images: model(images).pooler_output.flatten(1), train)


@case(INFERENCE, fullgraph=False)
def test_resnet_inference():
    return _resnet(train=False), (torch.randn(2, 3, 75, 75),)


@case(TRAINING)
def test_resnet_training_with_batch_norm():
    return _resnet(train=True), [(torch.randn(3, 3, 60, 60),) for _ in range(2)]
