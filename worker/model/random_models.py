"""Models with random weights, which need no download."""

from copy import deepcopy
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from inferq.protocol.worker_options import WorkerOptions
from worker.model.load.loading import LoadedModel
from worker.model.preparation import prepare_runner
from worker.model.runner import Runner

TINY: dict[str, Any] = {
    "vocab_size": 200,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    # Far larger than usual, so that the output depends on all of the context.
    "initializer_range": 0.2,
}


def random_model(
    family: str, settings: dict[str, Any], device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    no_special_tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    config = AutoConfig.for_model(family, **deepcopy(settings), **no_special_tokens)
    torch.manual_seed(0)
    with device:
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.eval().requires_grad_(False)
    return model


def runner_for(model: PreTrainedModel, pool_bytes: int, quantize: str | None = None) -> Runner:
    """Prepared as a worker would prepare it, from a copy."""
    tokenizer: Any = None
    loaded = LoadedModel(deepcopy(model), tokenizer, ("random",), model.num_parameters())
    options = WorkerOptions(model="random", kv_cache_bytes=pool_bytes, quantize=quantize)
    return prepare_runner(loaded, options)
