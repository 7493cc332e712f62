"""Sentence embeddings from a frozen text encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError
from pov_prompts._utils.extras import naming_extras

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 64


@naming_extras()
@torch.no_grad()
@cpu_by_default()
def embed_sentences(sentences: Sequence[str], encoder: str = DEFAULT_ENCODER) -> Tensor:
    """Mean-pooled unit embeddings `[Q, E]` from a transformers model, in a folder or on the Hub.

    Equal sentences get equal vectors, which is how training knows that they are repeats.
    """
    from transformers import AutoModel, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(encoder, trust_remote_code=False)
        model = AutoModel.from_pretrained(encoder, use_safetensors=True, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Could not load the text encoder {encoder}: {error}") from error
    distinct, sums = list(dict.fromkeys(sentences)), []
    for first in range(0, len(distinct), BATCH):
        some = distinct[first : first + BATCH]
        tokens = tokenizer(some, padding=True, truncation=True, max_length=128, return_tensors="pt")
        sums.append(
            (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        )
    rows = {sentence: row for row, sentence in enumerate(distinct)}
    return normalize(torch.cat(sums).float(), dim=1)[[rows[sentence] for sentence in sentences]]
