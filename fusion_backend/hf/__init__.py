"""For unedited `transformers` models: `compile`, and quantised key-value caches."""

try:
    from fusion_backend.hf.caches import Int8Cache, QuantizedCache
    from fusion_backend.hf.compiling import compile
except ImportError as error:
    raise ImportError(
        "fusion_backend.hf needs transformers 5.17 or later: pip install 'fusion-backend[hf]'"
    ) from error

__all__ = ["Int8Cache", "QuantizedCache", "compile"]
