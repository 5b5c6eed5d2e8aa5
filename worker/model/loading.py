"""Chooses a device and a dtype, and loads a model and its tokenizer."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class LoadError(Exception):
    """The model cannot be served as asked. The message is one line, for the user."""


@dataclass(frozen=True)
class LoadedModel:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase

    @property
    def context_length(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocabulary_size(self) -> int:
        """The width of the logits, which is often more than the tokenizer has."""
        return int(self.model.config.get_text_config().vocab_size)

    def fingerprint(self) -> str:
        """The revision and the dtype. A folder has no revision, so its weights stand for one."""
        revision = getattr(self.model.config, "_commit_hash", None) or _digest(self.model)
        return f"{revision[:12]}-{str(self.model.dtype).removeprefix('torch.')}"

    @property
    def eos_tokens(self) -> frozenset[int]:
        """Chat models often name several, and not the same ones in each place."""
        sources: list[Any] = [self.model.generation_config, self.model.config, self.tokenizer]
        named = [getattr(source, "eos_token_id", None) for source in sources]
        lists = [ids if isinstance(ids, list) else [ids] for ids in named if ids is not None]
        return frozenset(token for ids in lists for token in ids)


def _digest(model: PreTrainedModel) -> str:
    """Of a sample of every tensor: training changes nearly all of the values that it touches."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        sample = weight.flatten()[:: (weight.numel() // 4096) | 1]
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()


def choose_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name in _DTYPES:
        return _DTYPES[name]
    if name != "auto":
        raise LoadError(f"--dtype must be auto, {', '.join(_DTYPES)}; got '{name}'")
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32


def load_model(name: str, dtype: torch.dtype, device: torch.device) -> LoadedModel:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return LoadedModel(model.to(device).eval().requires_grad_(False), tokenizer)
