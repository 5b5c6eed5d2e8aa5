"""Tiny random models with a real tokenizer, saved as a user's folder would be."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CONTEXT_LENGTH = 512
EOS = "<|end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' + message.role + '|>\\n' + message.content + eos_token + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)

_CORPUS = """The teacher found the old garden near the river. A student opened the small window and
watched the quiet village. Answer the question: yes or no, true or false, positive or negative."""

_COMMON = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT_LENGTH,
}
# Weights far larger than the usual start, so that the output depends on all of the context.
_GATED = {**_COMMON, "intermediate_size": 96, "num_key_value_heads": 2, "initializer_range": 0.2}
_FAMILIES = {
    "llama": _GATED,
    "opt": {**_COMMON, "ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2},
    "gpt2": {**_COMMON, "initializer_range": 0.2},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.5},
    "lfm2": {**_GATED, "layer_types": ["conv", "full_attention"]},
}


def tiny_tokenizer(chat_template=CHAT_TEMPLATE):
    """Byte-level BPE, so it can write any text, and split any character between tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=352,
        special_tokens=[EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=EOS, chat_template=chat_template
    )


def save_tiny_model(family, folder, tokenizer=None, **settings):
    tokenizer = tokenizer or tiny_tokenizer()
    eos = tokenizer.eos_token_id
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": eos, "bos_token_id": eos}
    settings = {**_FAMILIES.get(family, _GATED), **tokens, "pad_token_id": None, **settings}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
