"""Libraries that compile pretrained models, used as their own documentation shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from inductor_safe.testing import assert_same_bits
from tests.callers.checks import OURS, assert_same_when_compiled

pytestmark = pytest.mark.models

GPT2 = "distilbert/distilgpt2"
PROMPTS = [
    "The history of the printing press begins",
    "In a small village by the sea,",
    "def fibonacci(n):",
    "Scientists announced on Tuesday that",
    "My favourite recipe for bread needs",
    "The committee could not agree on",
    "Once the train had left the station",
    "Floating-point numbers are",
]


@pytest.mark.parametrize(("cache", "layers"), [("dynamic", 6), ("static", 2)])
def test_greedy_decoding_in_bfloat16(cache, layers):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GPT2, padding_side="left", pad_token="<|endoftext|>")
    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt")

    def run(compiling):
        model = AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.bfloat16, n_layer=layers)
        if compiling:
            model.compile(**OURS)
        result = model.generate(
            **prompts,
            do_sample=False,
            max_new_tokens=12,
            cache_implementation=cache,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return result.sequences, result.logits

    assert_same_when_compiled(run, "inference")


def test_decoding_with_grouped_query_attention():
    from transformers import AutoModelForCausalLM

    def run(compiling):
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=1)
        if compiling:
            model.compile(**OURS)
        return model.generate(
            torch.randint(1000, 20000, (1, 19)),
            max_new_tokens=3,
            cache_implementation="static",
            output_logits=True,
            return_dict_in_generate=True,
        ).logits

    assert_same_when_compiled(run, "inference")


def test_training_with_grouped_query_attention_and_a_mask_that_eager_drops():
    from transformers import AutoModelForCausalLM

    def run(compiling):
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=1)
        if compiling:
            model.compile(**OURS)
        ids = torch.randint(1000, 20000, (1, 64))
        model(ids, attention_mask=torch.ones_like(ids), labels=ids, use_cache=False).loss.backward()
        return [weight.grad for weight in model.parameters()]

    assert_same_when_compiled(run, "forward", "backward")


def test_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    def run(compiling):
        model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
        if compiling:
            model.compile(**OURS)
        return model.encode(PROMPTS, batch_size=3, convert_to_tensor=True)

    assert_same_when_compiled(run, "inference")


def test_the_trainer_through_the_switch(tmp_path):
    script = Path(__file__).with_name("trainer_script.py")
    variables = {"INDUCTOR_SAFE": "1", "INDUCTOR_SAFE_VERIFY": "", "TORCH_LOGS": "+inductor_safe"}
    for how in ("eager", "compile"):
        command = [sys.executable, script, tmp_path, how]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert_same_bits(torch.load(tmp_path / "compile.pt"), torch.load(tmp_path / "eager.pt"))
    assert {*re.findall(r"(\w+) graph\n.* fuses ", done.stderr)} >= {"forward", "backward"}
    assert "runs eagerly" not in done.stderr
