"""The formats in which each file is one row."""

from typing import NamedTuple

from stoker.sources.format_table import AUDIO, IMAGES, Format


class Media(NamedTuple):
    format: Format
    # The column that holds the files' bytes.
    column: str
    # What messages call one file.
    noun: str
    most_bytes: int


IMAGE_FILES = Media(IMAGES, "image", "image", 256 << 20)
AUDIO_FILES = Media(AUDIO, "audio", "audio file", 1 << 30)
MEDIA = {media.format: media for media in (IMAGE_FILES, AUDIO_FILES)}
