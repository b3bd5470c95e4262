"""The models that must be invariant, with random weights that are the same in every process."""

import hashlib
import warnings

import torch

import fusion_backend
from fusion_backend import ops
from tools.cases.invariant import INVARIANT, cache_tensors, llama, step

TINY_LLAMA = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 64,
    "vocab_size": 96,
    "num_hidden_layers": 1,
}


def gpt2(device, **sizes):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    with torch.device(device):
        config = GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes)
        return GPT2LMHeadModel(config).eval().requires_grad_(False)


def attention_block(x, weights, matmul=ops.matmul_persistent, log_softmax=ops.log_softmax, mean=ops.mean_dim):
    q, k, v = (matmul(x, w).unflatten(-1, (8, -1)).transpose(1, 2) for w in weights[:3])
    mixed = log_softmax(q @ k.mT / q.shape[-1] ** 0.5, -1).exp() @ v
    out = matmul(mixed.transpose(1, 2).flatten(2), weights[3])
    return out - mean(out, -1, True)


def compiled(function, device="cuda", **kwargs):
    options = INVARIANT | {"fusion.interpret": device == "cpu"}
    return torch.compile(function, backend=fusion_backend.backend, options=options, fullgraph=True, **kwargs)


def subject(name, invariant, device, tiny):
    """A function of one batched tensor, and a function from a batch size to such a tensor."""
    if name == "attention_block":
        torch.manual_seed(0)
        tokens, width = (4, 64) if tiny else (128, 512)
        weights = [torch.randn(width, width, device=device) / width**0.5 for _ in range(4)]
        kernels = () if invariant else (torch.matmul, torch.log_softmax, torch.mean)
        return lambda x: attention_block(x, weights, *kernels), lambda n: torch.randn(
            n, tokens, width, device=device
        )
    if name == "llama":
        model = llama(device, **TINY_LLAMA if tiny else {})
    else:
        model = gpt2(device, **{"n_embd": 32, "n_head": 2, "n_layer": 1, "vocab_size": 96} if tiny else {})
    shape, words = [5 if tiny else 16], model.config.vocab_size
    return lambda ids: model(ids, use_cache=False).logits, lambda n: torch.randint(
        words, [n, *shape], device=device
    )


def digests(name, sizes, dynamic, invariant=True, device="cuda", tiny=False):
    """A hash of one sample's result at the first, middle and last position of a batch of each size."""
    function, make = subject(name, invariant, device, tiny)
    run = (
        compiled(function, device, dynamic=dynamic) if invariant else torch.compile(function, dynamic=dynamic)
    )
    sample, found = make(1)[0], {}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not batch invariant")
        for size in sizes:
            for position in sorted({0, size // 2, size - 1}):
                batch = make(size)
                batch[position] = sample
                result = run(batch)[position]
                assert result.isfinite().all()
                bits = result.contiguous().view(torch.uint8).cpu().numpy()
                found[size, position, dynamic] = hashlib.sha256(bits).hexdigest()[:12]
    return found


def prefill_and_decode(model, tokens, decoded, capacity, batch):
    """The logits at the positions `decoded`: from one prefill, and from decode steps."""
    device = model.device
    run = compiled(step, device.type, dynamic=False)
    ids = torch.randint(model.config.vocab_size, (batch, tokens), device=device)
    cache = cache_tensors(model, 1, capacity)
    prefilled = run(model, ids[:1], torch.tensor(0, device=device), cache)[0, decoded]
    shared = cache_tensors(model, batch, capacity)
    for ours, theirs in zip(cache, shared, strict=True):
        theirs[:1] = ours
    steps = [
        run(model, ids[:, at, None].clone(), torch.tensor(at, device=device), shared)[0, 0] for at in decoded
    ]
    return prefilled, torch.stack(steps)
