"""A tokenizer by name or path, set to give the same whole documents in every run."""

import errno
import json
import os
from hashlib import blake2b
from pathlib import Path
from typing import Any

from stoker.arguments import need
from stoker.errors import DataError
from stoker.messages import listing

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "[EOS]", "[SEP]")


class Tokenizer:
    """A document is `head`, the ids of its text, and `tail`.

    `eod` is a token or its id; by default the tokenizer's own, and False for none.
    """

    def __init__(self, name: str, eod: str | bool = True, add_special_tokens: bool = False) -> None:
        library = need("tokenizers", "text", "tokenizers")
        self.name, content = name, _find(name).read_bytes()
        self.digest = blake2b(content, digest_size=16).hexdigest()
        try:
            described = json.loads(content)
            # A saved tokenizer may be set to cut, pad or draw at random.
            described |= {"truncation": None, "padding": None}
            if described["model"].get("dropout"):
                described["model"]["dropout"] = None
            loaded = library.Tokenizer.from_str(json.dumps(described))
            # From tokenizers 1.0 on, only a compiled tokenizer encodes, and it has no slower kind of batch.
            self.inner = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:
            raise DataError(f"{name} is not a tokenizer.json ({error}); give one, or a name on the hub") from None
        self._added = [token["content"] for token in described.get("added_tokens", ())]
        self._encode_batch = getattr(self.inner, "encode_batch_fast", self.inner.encode_batch)
        self.head, self.tail = self._own_marks() if add_special_tokens else ([], [])
        self.eod = None if eod is False else self._own_end() if eod is True else self._id_of(eod)
        if self.eod is not None and self.tail[-1:] != [self.eod]:
            self.tail.append(self.eod)
        self.vocab_size: int = max([*self.inner.get_vocab().values(), *self.head, *self.tail], default=0) + 1

    def encode(self, texts: list[str]) -> list[Any]:
        """Use every core, without the GIL."""
        try:
            encodings: list[Any] = self._encode_batch(texts, add_special_tokens=False)
        except Exception as error:
            raise DataError(f"{self.name} cannot encode some of the text ({error}); use another tokenizer") from None
        return encodings

    def _own_marks(self) -> tuple[list[int], list[int]]:
        """Return what the tokenizer's template puts before and after a text."""
        for probe in ("a", *sorted(self.inner.get_vocab())):
            plain, marked = self.encode([probe])[0].ids, self.inner.encode(probe).ids
            places = [at for at in range(len(marked)) if marked[at : at + len(plain)] == plain]
            if plain and len(places) == 1:
                return marked[: places[0]], marked[places[0] + len(plain) :]
        raise DataError(f"the template of {self.name} does not hold a text once; leave --add-special-tokens out")

    def _own_end(self) -> int:
        named = _settings(self.name).get("eos_token")
        for token in (named.get("content") if isinstance(named, dict) else named, *_USUAL_ENDS):
            if isinstance(token, str) and (found := self.inner.token_to_id(token)) is not None:
                return int(found)
        raise ValueError(f"{self.name} has no usual end-of-document token; {self._advice()}")

    def _id_of(self, token: str) -> int:
        if token.isascii() and token.isdecimal():
            found = int(token) if len(token) < 10 and self.inner.id_to_token(int(token)) is not None else None
        else:
            found = self.inner.token_to_id(token)
        if found is None:
            raise ValueError(f"{self.name} has no token {token!r}; {self._advice()}")
        return found

    def _advice(self) -> str:
        known = f". Its special tokens are {listing(map(repr, self._added))}" if self._added else ""
        return f"pass --eod with a token or its id, or --no-eod{known}"


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "tokenizer.json").is_file():
            advice = "The folder has no tokenizer.json; write one with save_pretrained() of a fast tokenizer"
            raise FileNotFoundError(errno.ENOENT, advice, name)
        return path / "tokenizer.json"
    if path.exists():
        return path
    if name.startswith((".", "~", os.sep)) or name.endswith(".json") or name.count("/") > 1:
        raise FileNotFoundError(errno.ENOENT, "No such tokenizer; check the path", name)
    hub = need("huggingface_hub", "text", "huggingface_hub")
    try:
        return Path(hub.hf_hub_download(name, "tokenizer.json"))
    except Exception as error:
        raise OSError(
            f"{name} is no file here, and the Hugging Face hub gave no tokenizer.json for it; check the name, the "
            f"network and HF_TOKEN, or give a local file. The hub's client said: {' '.join(str(error).split())}"
        ) from error


def _settings(name: str) -> dict[str, Any]:
    """Return what transformers keeps beside a tokenizer.json, if anything."""
    path = Path(name).expanduser()
    if path.exists():
        path = path / "tokenizer_config.json" if path.is_dir() else path.with_name("tokenizer_config.json")
        # Another file in the folder need not be the tokenizer that the settings are for.
        if not path.exists() or _find(name).name != "tokenizer.json":
            return {}
    else:
        hub = need("huggingface_hub", "text", "huggingface_hub")
        try:
            path = Path(hub.hf_hub_download(name, "tokenizer_config.json"))
        except need("huggingface_hub.utils", "text", "huggingface_hub").EntryNotFoundError:
            return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise DataError(f"{path} is not a JSON object; mend it, or pass --eod") from None
