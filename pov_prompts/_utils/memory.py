"""Recognising a lack of memory, without importing torch."""

_PHRASES = ("out of memory", "can't allocate memory", "not enough memory", "invalid buffer size")


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has an error of its own for this. MPS and the CPU raise a plain `RuntimeError`."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(p in str(error).lower() for p in _PHRASES)
