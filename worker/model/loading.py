"""Loads a model and its tokenizer."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from worker.model.devices import choose_dtype
from worker.model.errors import LoadError
from worker.model.fingerprint import revision_of
from worker.model.stage import Span, check_separable, span_of, staged_class
from worker.options import WorkerOptions


@dataclass(frozen=True)
class LoadedModel:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    fingerprints: tuple[str, ...]
    """Of the base model, then with each adapter. They are the same on every rank and stage."""
    parameters: int
    """How many this process has loaded."""
    span: Span | None = None

    @property
    def context_length(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocabulary_size(self) -> int:
        """The width of the logits, which is often more than the tokenizer has."""
        return int(self.model.config.get_text_config().vocab_size)

    @property
    def eos_tokens(self) -> frozenset[int]:
        """Chat models often name several, and not the same ones in each place."""
        sources: list[Any] = [self.model.generation_config, self.model.config, self.tokenizer]
        named = [getattr(source, "eos_token_id", None) for source in sources]
        lists = [ids if isinstance(ids, list) else [ids] for ids in named if ids is not None]
        return frozenset(token for ids in lists for token in ids)


def load_config(options: WorkerOptions) -> PreTrainedConfig:
    config: PreTrainedConfig = AutoConfig.from_pretrained(options.model, **_source(options))
    return config


def load_model(options: WorkerOptions, device: torch.device, **placement: Any) -> LoadedModel:
    """`placement` goes to `from_pretrained`. With `options.stage`, only its layers are read."""
    transformers.logging.disable_progress_bar()
    config, dtype = load_config(options), choose_dtype(options.dtype, device)
    span = span_of(config, options) if options.stage else None
    loader: Any = AutoModelForCausalLM
    if span:
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise LoadError("--stage splits only the decoder families that transformers ships")
        loader = staged_class(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], span)
    model = loader.from_pretrained(options.model, dtype=dtype, **_source(options), **placement)
    model = model.to(device).eval().requires_grad_(False)
    if span:
        check_separable(model, span)
    tokenizer = AutoTokenizer.from_pretrained(options.model, **_source(options))
    fingerprint = f"{revision_of(options)[:12]}-{str(dtype).removeprefix('torch.')}"
    return LoadedModel(model, tokenizer, (fingerprint,), model.num_parameters(), span)


def _source(options: WorkerOptions) -> dict[str, Any]:
    return {
        "revision": options.revision or "main",
        "cache_dir": options.download_dir,
        "trust_remote_code": options.trust_remote_code,
    }
