"""Train a soft prompt through a model whose layers run on two other workers.

    inferq serve
    inferq worker --model HuggingFaceTB/SmolLM2-135M-Instruct --serve-layers --stage 1/2
    inferq worker --model HuggingFaceTB/SmolLM2-135M-Instruct --serve-layers --stage 2/2
    python examples/prompt_tuning.py

This process loads only the embeddings, the final norm and the head.
"""

import argparse

import torch
from transformers import AutoTokenizer

from inferq import InferqError
from inferq.layers import Ends, RemoteLayers

FIRST_GUESS = "Give each review the verdict good or bad.\n"
REVIEWS = [
    ("It broke after a day.", " bad."),
    ("Works exactly as promised.", " good."),
    ("The parcel never arrived.", " bad."),
    ("My children love it.", " good."),
    ("Loud, slow and overpriced.", " bad."),
    ("I would buy it again.", " good."),
]
UNSEEN = ["A waste of money.", "The best kettle I have owned."]
IGNORED = -100


def question(tokenizer, review):
    return tokenizer.encode(f"Review: {review}\nVerdict:", add_special_tokens=False)


def training_batch(tokenizer):
    """Tokens, and labels for the verdicts. No token sees padding that is on its right."""
    tokens, labels = [], []
    for review, verdict in REVIEWS:
        asked = question(tokenizer, review)
        answer = tokenizer.encode(verdict, add_special_tokens=False)
        tokens.append(torch.tensor(asked + answer))
        labels.append(torch.tensor([IGNORED] * len(asked) + answer))
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(tokens, batch_first=True), pad(labels, batch_first=True, padding_value=IGNORED)


def train(layers, ends, tokenizer, steps, learning_rate):
    start = torch.tensor(tokenizer.encode(FIRST_GUESS, add_special_tokens=False))
    prompt = torch.nn.Parameter(ends.embed(start))
    optimizer = torch.optim.Adam([prompt], learning_rate)
    tokens, labels = training_batch(tokenizer)
    wanted = labels != IGNORED
    for step in range(1, steps + 1):
        embeddings = torch.cat([prompt.expand(len(tokens), -1, -1), ends.embed(tokens)], dim=1)
        hidden = layers(embeddings)[:, len(prompt) - 1 : -1]  # Each predicts the token after it.
        loss = torch.nn.functional.cross_entropy(ends.head(hidden[wanted]), labels[wanted])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
    return prompt.detach()


def complete(layers, ends, prompt, asked, new_tokens):
    embeddings, tokens = torch.cat([prompt, ends.embed(torch.tensor(asked))])[None], []
    with layers.session(max_length=embeddings.shape[1] + new_tokens) as session:
        for _ in range(new_tokens):
            token = ends.head(session.step(embeddings)[:, -1:]).argmax(-1)
            tokens.append(token.item())
            embeddings = ends.embed(token)
    return tokens


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--url", default="http://127.0.0.1:5000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=0.03)
    options = parser.parse_args(arguments)

    tokenizer, ends = AutoTokenizer.from_pretrained(options.model), Ends(options.model)
    layers = RemoteLayers(options.url, options.model)
    prompt = train(layers, ends, tokenizer, options.steps, options.learning_rate)
    for review in UNSEEN:
        tokens = complete(layers, ends, prompt, question(tokenizer, review), new_tokens=2)
        print(f"{review} -> {tokenizer.decode(tokens)!r}")


if __name__ == "__main__":
    try:
        main()
    except InferqError as error:
        raise SystemExit(f"error: {error}") from None
