"""Finds the sentences of a text file that are nearest in meaning to a question.

The encoder is Xenova/all-MiniLM-L6-v2, which is downloaded from the Hugging Face Hub on first use.
"""

import argparse
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import registry
import registry.onnx

MODEL = "Xenova/all-MiniLM-L6-v2"
#: The tokens that the encoder was trained to read, and the sentences in one run.
MOST_TOKENS, BATCH = 256, 16


@registry.transform
def pooled(states: Any, mask: Any) -> Any:
    """The sum of each sentence's own tokens, scaled to length 1."""
    total = np.where(mask[..., None] > 0, states, 0).sum(1)
    return total / np.linalg.norm(total, axis=-1, keepdims=True)


class Encoder:
    """One plan serves batches of every size and length."""

    def __init__(self) -> None:
        self._plan = registry.compile(registry.onnx.load(hf_hub_download(MODEL, "onnx/model.onnx")))
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        tokenizer.truncation = Truncation(MOST_TOKENS)
        tokenizer.padding = Padding()  # to the longest of each batch
        self._tokenizer = tokenizer.compile()

    def _encode_batch(self, sentences: list[str]) -> Any:
        encoded = self._tokenizer.encode_batch(sentences)
        inputs = {
            "input_ids": np.array([each.ids for each in encoded]),
            "attention_mask": np.array([each.attention_mask for each in encoded]),
            "token_type_ids": np.array([each.type_ids for each in encoded]),
        }
        return pooled(self._plan.run(inputs)["last_hidden_state"], inputs["attention_mask"])

    def encode(self, sentences: list[str]) -> Any:
        """A unit vector for each sentence."""
        batches = (sentences[k : k + BATCH] for k in range(0, len(sentences), BATCH))
        return np.concatenate([self._encode_batch(each) for each in batches])


def sentences_in(text: str) -> list[str]:
    """Each distinct sentence, from the shortest, so that a batch needs little padding."""
    parts = re.split(r"(?<=[.!?])\s+|\n\s*\n|\n(?=\s*[-*|#])", text)
    return sorted(dict.fromkeys(" ".join(each.split()) for each in parts if each.strip()), key=len)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="text in UTF-8")
    parser.add_argument("questions", nargs="*", help="default: each line of the standard input")
    parser.add_argument("--top", type=int, default=3, help="how many sentences to show")
    options = parser.parse_args()
    try:
        sentences = sentences_in(options.file.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        parser.error(f"{options.file} cannot be read as UTF-8 text: {error}")
    if not sentences:
        parser.error(f"{options.file} has no text")

    encoder, started = Encoder(), time.perf_counter()
    vectors = encoder.encode(sentences)
    print(f"{len(sentences)} sentences in {time.perf_counter() - started:.1f} s", file=sys.stderr)
    for question in options.questions or filter(None, map(str.strip, sys.stdin)):
        scores = vectors @ encoder.encode([question])[0]
        print(question)
        for index in np.argsort(-scores)[: options.top]:
            print(f"  {scores[index]:.2f}  {sentences[index]}", flush=True)


if __name__ == "__main__":
    main()
