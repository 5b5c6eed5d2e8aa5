"""Engines for tests, and transformers' own answers to hold them against."""

import torch

from worker.engine.scheduler import Limits
from worker.engine.sequence import Sampling, Sequence
from worker.engine.startup import start_engine
from worker.model.loading import load_model
from worker.model.step import BLOCK_SIZE

CPU = torch.device("cpu")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"


def load(name, device=CPU):
    return load_model(str(name), torch.float32, device)


def make_engine(name, blocks=64, step_tokens=48, sequences=16, device=CPU):
    model = load(name, device).model
    config = model.config
    kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_size = config.hidden_size // config.num_attention_heads
    block_bytes = BLOCK_SIZE * config.num_hidden_layers * 2 * kv_heads * head_size * 4
    limits = Limits(step_tokens=step_tokens, sequences=sequences)
    return start_engine(model, blocks * block_bytes, limits)


def drain(engine):
    while not engine.idle:
        engine.step()


def generate(engine, prompts, n=1, **sampling):
    """The new tokens of every choice of every prompt, all run together."""
    groups = [[Sequence(list(p), Sampling(**sampling), i) for i in range(n)] for p in prompts]
    for group in groups:
        engine.add(group)
    drain(engine)
    return [each.tokens[each.prompt_length :] for group in groups for each in group]


def stock_greedy(model, prompt, count):
    tokens = torch.tensor([prompt], device=model.device)
    out = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
    )
    return out[0, len(prompt) :].tolist()
