"""Placeholder."""


def is_megatron(path: str, head: bytes) -> bool:
    return False
