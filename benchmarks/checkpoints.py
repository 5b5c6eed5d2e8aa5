"""Save random weights in the shape of a published model, with SmolLM2's tokenizer."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks.workloads import MODEL
from inferq.terminal import say

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "lfm2-350m": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "intermediate_size": 6656,  # Of which the model takes two thirds.
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
}
_ATTENTION_GAIN, _LOGIT_GAIN, _UNUSED_GAIN = 0.02, 8, 0.1


def build(shape: dict[str, Any], folder: Path) -> None:
    """In bfloat16 and with a tied output head, as all of `SHAPES` are published."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = {f"{kind}_token_id": tokenizer.eos_token_id for kind in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(**shape, **tokens, tie_word_embeddings=True)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if config.model_type == "qwen3":
        texts = tokenizer.batch_decode(
            [[i] for i in range(len(tokenizer))], skip_special_tokens=True
        )
        _vary_text(model, [i for i, text in enumerate(texts) if text and "\ufffd" not in text])
    say(f"Saving {model.num_parameters():,} random weights in {folder}")
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


@torch.no_grad()
def _vary_text(model: PreTrainedModel, printable: list[int]) -> None:
    """So that it writes `printable` tokens only, in no cycle. The arithmetic stays the same."""
    # Random attention is nearly even, so all positions come to one state and one greedy token,
    # and speculative decoding skips most steps. With faint attention, a token's MLPs pick the next.
    # Sharp attention would do too, but it magnifies rounding until the probe refuses int8.
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight *= _ATTENTION_GAIN
    # llama-server fails a text that is not UTF-8, and the head is wider than the tokenizer. With
    # the other logits far apart, tokens whose logits stay near 0 are not even sampled.
    model.model.norm.weight *= _LOGIT_GAIN
    head = model.get_output_embeddings().weight
    gains = torch.full((len(head), 1), _UNUSED_GAIN)
    gains[printable] = 1
    head *= gains


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    build(SHAPES[arguments.shape], arguments.folder)


if __name__ == "__main__":
    main()
