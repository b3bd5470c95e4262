"""What Trainer and TRL need around a tiny model, with nothing downloaded."""

import tokenizers
import torch
import transformers

from tests.support.hf import qwen3

WORDS = ["<pad>", "<eos>", *(f"w{at}" for at in range(62))]


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def policy(device="cpu"):
    torch.manual_seed(0)
    return qwen3(device, eos_token_id=1)


def settings(folder, **more):
    """Arguments that every trainer's configuration takes."""
    on_gpu = torch.cuda.is_available()
    return {
        "output_dir": str(folder), "max_steps": 1, "per_device_train_batch_size": 2, "logging_steps": 1,
        "save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": not on_gpu, "bf16": False,
        "learning_rate": 1e-2,
    } | more  # fmt: skip


def tokens(count=8, length=6):
    rows = torch.randint(2, len(WORDS), (count, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def sentences(column):
    """Of two lengths, so that one is padded."""
    import datasets  # Only TRL needs it.

    return datasets.Dataset.from_dict({column: ["w1 w2 w3", "w9 w8 w7 w6 w5"]})


def odd_tokens(completion_ids, **_):
    """A reward."""
    return [float(sum(token % 2 for token in row)) for row in completion_ids]
