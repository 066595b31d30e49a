"""The Hugging Face Hub, against a mock that huggingface_hub's own client accepts."""

import asyncio
import logging
import pickle

import huggingface_hub
import numpy as np
import pytest

import stoker
from stoker.dataset.dataset import view_of
from tests.cloud import mocks
from tests.cloud.mocks import SECRET, site, soon, values
from tests.support import run_python

SET = "hf://datasets/me/set"


@pytest.fixture
def hub(folder, monkeypatch):
    with site(folder) as files, mocks.hub(folder, files) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", SECRET)
        yield server
        assert not any("Authorization" in asked.headers for asked in files.asked)


def limited(seconds):
    return 429, {"RateLimit": f'"resolvers";r=0;t={seconds}'}, b""


def test_it_is_listed_in_pages_and_read_at_one_commit(hub):
    tree = huggingface_hub.HfApi(hub.url).list_repo_tree("me/set", repo_type="dataset", revision="abc", recursive=True)
    assert sum(entry.path.endswith(".npy") for entry in tree) == 3
    assert values(SET) == [1, 2, 10]
    assert values(f"{SET}@refs/convert/parquet/**/?.npy") == [1, 2]
    assert values(f"{SET}@~parquet/train/a b/10.npy") == [10]
    for missing in ("hf://datasets/me/other", f"{SET}/test"):
        with pytest.raises(FileNotFoundError, match=missing):
            values(missing)


def test_a_page_that_is_missing_does_not_end_the_listing(hub):
    hub.fault = lambda asked: (404, {}, b"") if "cursor" in asked.target else None
    with pytest.raises(FileNotFoundError, match="404"):
        values(f"{SET}/train/a b")


def test_the_token_is_that_of_huggingface_hub(hub, monkeypatch, tmp_path):
    with pytest.raises(PermissionError, match=f"401.*{SET}"):
        values(SET, anonymous=True)
    monkeypatch.delenv("HF_TOKEN")
    assert values(SET, token=SECRET) == [1, 2, 10]
    (tmp_path / "token").write_text(f"{SECRET}\n")
    assert values(SET) == values(SET, token=True) == [1, 2, 10]
    with pytest.raises(PermissionError, match="401"):
        values(SET, token=False)


def test_offline_mode_is_obeyed(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="HF_HUB_OFFLINE is set; unset it"):
        values(SET)
    assert not hub.asked


def test_a_renamed_private_repository_is_redirected_once(hub):
    assert values("hf://datasets/me/old") == [1, 2, 10]
    assert sum("/me/old/" in asked.target for asked in hub.asked) == 1


def test_odd_names_are_redirected(hub, folder):
    names = ["a b.npy", "a%20b.npy", "é#+(1).npy", "a[1].npy", "a|b.npy", "a^b.npy", "[raw] v2/k=v/x.npy"]
    for number, name in enumerate(names):
        (path := folder / "odd" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(path, [number])
    assert [values(f"{SET}/odd/{name}") for name in names] == [[number] for number in range(len(names))]


@pytest.mark.parametrize("part", ["/revision/", "/tree/", "/resolve/"])
def test_the_rate_limit_is_waited_out(hub, monkeypatch, caplog, part):
    slept, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: slept.append(seconds) or sleep(0))
    caplog.set_level(logging.DEBUG)
    hub.fault = lambda asked: limited(250) if part in asked.target and sum(slept) < 250 else None
    assert values(f"{SET}/train/a b/2.npy", retries=1) == [2]
    assert 250 < sum(slept) < 252
    assert caplog.text.count(f"waiting 251 s for {SET}") == 1 and SECRET not in caplog.text


def test_a_timeout_and_close_end_the_wait(hub, folder, our_threads):
    np.save(folder / "long.npy", np.arange(100_000))
    hub.url = hub.url.replace("127.0.0.1", "localhost")  # A name is looked up in a thread, which must end too.
    data = stoker.open(f"{SET}/long.npy", storage_options={"endpoint": hub.url})
    view_of(data).fingerprint  # noqa: B018
    hub.fault = lambda asked: limited(250)
    with stoker.Loader(data, 50_000, workers=2, timeout=1) as loader, pytest.raises(TimeoutError):
        list(loader)
    assert soon(lambda: not our_threads())


def test_ctrl_c_and_exit_end_the_wait(hub, folder, monkeypatch):
    code = """
        import logging, os, pickle, signal, sys, stoker
        interrupt = lambda record: record.msg.startswith("waiting") and os.kill(os.getpid(), signal.SIGINT)
        logging.getLogger("stoker").addFilter(interrupt)
        for read in (lambda: stoker.open(sys.argv[1]), lambda: pickle.loads(bytes.fromhex(sys.argv[2]))[:]):
            try:
                read()
            except KeyboardInterrupt:
                print("interrupted")
    """
    monkeypatch.delenv("HF_HUB_OFFLINE")
    data = stoker.open(SET)
    hub.fault = lambda asked: limited(250)
    assert run_python(code, SET, pickle.dumps(data).hex()).split() == ["interrupted"] * 2
