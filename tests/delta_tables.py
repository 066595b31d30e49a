"""Delta tables with what only Spark writes: deletion vectors, and columns that were renamed or dropped."""

import json
import struct
import uuid
import zlib

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable

_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def actions(table, kind):
    """Those of one kind in the whole log."""
    lines = (line for path in sorted(table.glob("_delta_log/*.json")) for line in path.read_text().splitlines())
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def commit(table, *changes):
    version = len(list(table.glob("_delta_log/*.json")))
    (table / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, changes)))


def protocol(*features):
    lists = {"readerFeatures": features, "writerFeatures": features}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **lists}}


def change_schema(table, change, **configuration):
    """Commits the schema's fields as `change` leaves them."""
    metadata = actions(table, "metaData")[-1]
    change((schema := json.loads(metadata["schemaString"]))["fields"])
    metadata["configuration"] |= configuration
    commit(table, {"metaData": metadata | {"schemaString": json.dumps(schema)}})


def delete_rows(table, choose):
    """Gives every file a deletion vector of the rows `choose(count)`, of which there may be 4,096 below 65,536."""
    changes = [protocol("deletionVectors", "columnMapping")]
    for add in actions(table, "add"):
        if rows := sorted(set(map(int, choose(json.loads(add["stats"])["numRecords"])))):
            # One Roaring bitmap with one container, which is an array.
            bitmap = struct.pack(f"<IQIIIHHI{len(rows)}H", 1681511377, 1, 0, 12346, 1, 0, len(rows) - 1, 16, *rows)
            name, frame = uuid.uuid4(), struct.pack(f">BI{len(bitmap)}sI", 1, len(bitmap), bitmap, zlib.crc32(bitmap))
            (table / f"deletion_vector_{name}.bin").write_bytes(frame)
            digits = np.frombuffer(name.bytes, ">u4")[:, None] // 85 ** np.arange(4, -1, -1) % 85
            vector = {"storageType": "u", "pathOrInlineDv": "".join(_Z85[digit] for digit in digits.flat), "offset": 1}
            vector |= {"sizeInBytes": len(bitmap), "cardinality": len(rows)}
            changes += [
                {"remove": {"path": add["path"], "dataChange": True}},
                {"add": add | {"deletionVector": vector}},
            ]
    commit(table, *changes)


def scanned(table, version=None):
    """deltalake's own rows, in no order."""
    table = DeltaTable(table, version)
    return pa.table(table.scan()).cast(pa.schema(table.schema().to_arrow()))
