"""Audio files, a row each, with a folder for each class or a table of metadata."""

from collections.abc import Iterable, Sequence

from stoker.sources.image_folder import Images, open_media
from stoker.sources.media import AUDIO_FILES


def open_audio(
    paths: Sequence[str],
    columns: Sequence[str] | None,
    folders: Sequence[str],
    *,
    classes: Iterable[str] | None = None,
    metadata: bool | None = None,
) -> Images:
    return open_media(AUDIO_FILES, paths, columns, folders, classes, metadata)
