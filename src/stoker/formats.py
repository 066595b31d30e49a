"""What a package needs to add a format that is as fast, and as helpful, as the built-in ones."""

from stoker.columns.boxes import Crops
from stoker.columns.coded import Coded, Dictionary
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.column_source import ColumnSource
from stoker.sources.format_table import Format
from stoker.sources.opened import Beside, Chain
from stoker.sources.protocol import (
    Blocked,
    Croppable,
    Described,
    InFiles,
    Place,
    ReadsColumns,
    Source,
    Unblocked,
    Versioned,
)
from stoker.storage.files import Extent, File
from stoker.storage.records import Records, Segment

__all__ = [
    "Beside",
    "BlockSource",
    "Blocked",
    "Chain",
    "Coded",
    "ColumnSource",
    "Croppable",
    "Crops",
    "Described",
    "Dictionary",
    "Extent",
    "File",
    "Format",
    "InFiles",
    "Place",
    "Range",
    "ReadsColumns",
    "Records",
    "Segment",
    "Source",
    "Unblocked",
    "Versioned",
]
