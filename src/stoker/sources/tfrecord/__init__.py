"""Placeholder."""


def is_tfrecord(path: str, head: bytes) -> bool:
    return False
