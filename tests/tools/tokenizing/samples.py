"""Text, and small tokenizers of the usual kinds for it. They are JSON, which every version of the library loads."""

import json
import random
from collections import Counter
from functools import cache
from itertools import pairwise

import tokenizers

END = "<|endoftext|>"
_SPECIAL = (END, "<s>", "<unk>")
_WORDS = [
    *"the of and a to in it's we'll token stream shuffle naïve Straße e\u0301 привет 東京都の天気。 🙂 1234567".split(),  # noqa: SIM905
    *("(x+y)", "...", "—", " ", "\t", "\n", "\n", "\n\n", "end.\n", END),
]
_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KINDS = ("gpt2", "prefix space", "llama3", "llama2", "unigram", "wordpiece")


def text(words, seed=0):
    chance = random.Random(seed)
    return "".join(word + " " * (chance.random() < 0.8) for word in chance.choices(_WORDS, k=words))


def _as_bytes(text):
    """GPT-2's alphabet, in which each byte is a visible character."""
    hidden = [*range(33), *range(127, 161), 173]
    return "".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in text.encode())


def _bpe(words, alphabet):
    merges = []
    for _ in range(120):
        pair = Counter(pair for word in words for pair in pairwise(word.split(" "))).most_common(1)[0][0]
        words = [f" {word} ".replace(" {} {} ".format(*pair), f" {''.join(pair)} ")[1:-1] for word in words]
        merges.append(pair)
    vocabulary = _numbered([*alphabet, *map("".join, merges)])
    return {"type": "BPE", "vocab": vocabulary, "merges": [*dict.fromkeys(map(" ".join, merges))], "unk_token": "<unk>"}


def _numbered(tokens):
    return {token: number for number, token in enumerate(dict.fromkeys([*_SPECIAL, *tokens]))}


def with_model(model, special=(END,), **parts):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added = [{"id": number, "content": token, **flags} for number, token in enumerate(special)]
    unset = dict.fromkeys(["truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"])
    return {"version": "1.0", **unset, "added_tokens": added, "model": model, **parts}


@cache
def described(kind="gpt2"):
    """What a tokenizer.json holds. Its end of a document is 0."""
    sample, parts = text(300).replace(END, ""), {}
    letters = sorted({*"".join(_WORDS), "▁"})
    if kind == "llama2":  # its tokens run across words
        model = _bpe([" ".join(sample.replace(" ", "▁"))], letters)
        steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        parts["normalizer"] = {"type": "Sequence", "normalizers": steps}
    elif kind == "unigram":
        scored = enumerate(_numbered([*letters, *_WORDS[::2], *(f"▁{word}" for word in _WORDS)]))
        model = {"type": "Unigram", "unk_id": 2, "vocab": [[token, -3 - number / 64] for number, token in scored]}
        parts["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    elif kind == "wordpiece":
        model = {"type": "WordPiece", "unk_token": "<unk>", "continuing_subword_prefix": "##"}
        model |= {
            "max_input_chars_per_word": 100,
            "vocab": _numbered([*_WORDS, *letters, *(f"##{x}" for x in letters)]),
        }
        parts["pre_tokenizer"] = {"type": "BertPreTokenizer"}
    else:
        alphabet = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
        model = _bpe([" ".join(_as_bytes(f" {word}")) for word in sample.split(" ")], alphabet)
        bytewise = {"type": "ByteLevel", "add_prefix_space": kind == "prefix space", "trim_offsets": True}
        parts["pre_tokenizer"] = parts["decoder"] = bytewise = bytewise | {"use_regex": kind != "llama3"}
        if kind == "llama3":
            split = {"type": "Split", "pattern": {"Regex": _LLAMA_3}, "behavior": "Isolated", "invert": False}
            parts["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, bytewise]}
    start, end = ({"SpecialToken": {"id": token, "type_id": 0}} for token in ("<s>", END))
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    marks = {token: {"id": token, "ids": [number], "tokens": [token]} for number, token in enumerate(_SPECIAL)}
    template = {"single": [start, first, end], "pair": [first, second], "special_tokens": marks}
    return with_model(model, _SPECIAL, post_processor={"type": "TemplateProcessing", **template}, **parts)


def ids_of(texts, kind="gpt2", marks=False):
    """By the bare tokenizer, each text whole."""
    loaded = tokenizers.Tokenizer.from_str(json.dumps(described(kind)))
    bare = loaded.compile() if hasattr(loaded, "compile") else loaded
    return [encoding.ids + [0] * (not marks) for encoding in bare.encode_batch(texts, add_special_tokens=marks)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
