"""distilbert/distilgpt2 with a key-value cache: one graph for the prompt and for each step.

opgraft export export/distilgpt2.py:make -o distilgpt2.onnx
python export/distilgpt2.py distilgpt2.onnx "The quick brown fox"
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

import opgraft

NAME = "distilbert/distilgpt2"


class Step(nn.Module):
    """Takes new tokens and the cache so far, (layers, 2, batch, heads, past, width)."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, past: Tensor) -> dict[str, Tensor]:
        cache: Any = transformers.DynamicCache()
        for layer in range(past.shape[0]):
            cache.update(past[layer, 0], past[layer, 1], layer)
        # Counting along the mask keeps the positions right for prompts padded on the left.
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, past.shape[4] :]
        result = self.model(
            input_ids,
            attention_mask=attention_mask,
            position_ids=positions,
            past_key_values=cache,
            logits_to_keep=1,
        )
        present = [torch.stack([layer.keys, layer.values]) for layer in cache.layers]
        return {"logits": result.logits[:, 0], "present": torch.stack(present)}


def with_example(model: Any) -> tuple[nn.Module, Any, Any, Any]:
    step, config = Step(model).eval(), model.config
    ids = torch.randint(config.vocab_size, (2, 8), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    empty = torch.zeros(config.n_layer, 2, 2, config.n_head, 0, config.n_embd // config.n_head)
    prompt = ids[:, :5], mask[:, :5], empty
    with torch.no_grad():
        past = step(*prompt)["present"]
    dynamic = {
        "input_ids": {0: "batch", 1: "new"},
        "attention_mask": {0: "batch", 1: "total"},
        "past": {2: "batch", 4: "past"},
    }
    # Generation starts with an empty cache, and goes on one token at a time.
    checks = [prompt, (ids[:, 5:6], mask[:, :6], past)]
    return step, (ids[:, 5:], mask, past), dynamic, checks


def make() -> tuple[nn.Module, Any, Any, Any]:
    return with_example(transformers.GPT2LMHeadModel.from_pretrained(NAME))


def generate(model_path: Path, prompt: Sequence[int], count: int) -> list[int]:
    """Return the `count` most likely next tokens, one after another."""
    with opgraft.load(model_path) as model:
        cache = next(spec for spec in model.inputs if spec.name == "past")
        layers, _, _, heads, _, width = (n if isinstance(n, int) else 0 for n in cache.shape or ())
        past = np.zeros((layers, 2, 1, heads, 0, width), cache.dtype)
        tokens = list(prompt)
        for _ in range(count):
            feed = {
                "input_ids": np.array([tokens[past.shape[4] :]], np.int64),
                "attention_mask": np.ones((1, len(tokens)), np.int64),
                "past": past,
            }
            result = model.run(feed)
            tokens.append(int(result["logits"][0].argmax()))
            past = result["present"]
    return tokens[len(prompt) :]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Continue a text.")
    parser.add_argument("model", type=Path, help="the exported model, or its engine")
    parser.add_argument("text")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add")
    arguments = parser.parse_args()
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(NAME)
    start = tokenizer.encode(arguments.text) or [tokenizer.bos_token_id]
    try:
        print(
            arguments.text
            + str(tokenizer.decode(generate(arguments.model, start, arguments.tokens)))
        )
    except opgraft.OpgraftError as error:
        sys.exit(f"error: {error}")
