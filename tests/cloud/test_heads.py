import pyarrow as pa
import pyarrow.parquet as pq

from stoker.storage import heads
from stoker.storage.remote.store import Store


def test_a_later_start_fetches_no_footer_until_an_object_is_replaced(s3, tmp_path, monkeypatch):
    def put(number, text):
        pq.write_table(pa.table({"text": [text]}), path := tmp_path / f"{number}.parquet")
        s3.put(path)

    def opened():
        fetched.clear()
        return s3.open(s3.url, format="parquet"), len(fetched)

    fetched, get = set(), Store.get
    monkeypatch.setattr(Store, "get", lambda store, key, *rest: fetched.add(key) or get(store, key, *rest))
    monkeypatch.setattr(heads, "_LEAST_FILES", 8)
    for number in range(8):
        put(number, "old")
    assert opened()[1] == 8
    data, cost = opened()
    assert cost == 0 and data[3]["text"] == "old"
    put(3, "new")
    data, cost = opened()
    assert cost == 8 and data[3]["text"] == "new"
