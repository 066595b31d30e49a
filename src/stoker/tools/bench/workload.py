"""Finding a workload's YAML, and applying the command line's overrides as Hydra does.

Hydra itself is not used. Its `compose` took 166 ms of CPU time for the workload `default`, where this takes 11 ms, and
it imports every installed `hydra_plugins` package and lets a workload call any resolver that those register.
"""

import difflib
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from stoker.arguments import need, repeats
from stoker.messages import listing
from stoker.tools.bench import stores

Path: TypeAlias = tuple[str, ...]

_SHIPPED = os.path.join(os.path.dirname(__file__), "workloads")
_OVERRIDE = re.compile(r"(~|\+{0,2})([\w.-]+)(?:=(.*))?", re.S)
_MOST_BYTES, _MOST_NODES, _DEEPEST = 1 << 20, 100_000, 32
# Any other resolver is a function that the file would get to call.
_CALL = re.compile(r"\$\{(?!\s*(?:oc\.env|oc\.select)\s*:|\s*[\w.\[\]-]+\s*\})")


@dataclass(frozen=True)
class Workload:
    path: str
    tree: dict[str, Any]
    arguments: Sequence[str]
    overrides: Sequence[Path]
    run_dir: str | None
    output_subdir: str | None

    def overridden(self, path: Path) -> int:
        """Return the number, from 1, of the last override that set a key, or 0."""
        touching = (n for n, one in enumerate(self.overrides, 1) if one[: len(path)] == path[: len(one)])
        return max(touching, default=0)

    def as_yaml(self) -> str:
        return str(_yaml().safe_dump({"workload": stores.without_secrets(self.tree)}, sort_keys=False))


def load(arguments: Sequence[str], config_dir: str | None) -> Workload:
    name, changes, hydra = "default", [], {"hydra.run.dir": None, "hydra.output_subdir": ".hydra"}
    for argument in arguments:
        match = _OVERRIDE.fullmatch(argument)
        if not match or (match[3] is None and match[1] != "~"):
            raise ValueError(f"{argument!r} is no override; write workload=NAME, or ++workload.section.key=value")
        sign, key, text = match.groups()
        if key == "workload" and text:
            name = text
        elif key in hydra:
            hydra[key] = None if sign == "~" or _value(text) is None else _dated(text.strip("'\""))
        elif key.startswith("workload.") and all(key.split(".")):
            changes.append((tuple(key.split(".")[1:]), None if sign == "~" else _value(text)))
        else:
            hint = f"of Hydra's own keys there are only {' and '.join(hydra)}" if "hydra" in key else None
            raise ValueError(f"{key} is not in the workload; {hint or f'write ++workload.{key}=...'}")
    folders = _folders(config_dir)
    tree = _composed(path := _find(name, folders), folders, ())
    for keys, value in changes:
        if keys[0] == "model" and isinstance(tree.get("model"), str) and len(keys) > 1:
            tree["model"] = {"name": tree["model"]}
        elif keys == ("model",) and isinstance(tree.get("model"), dict) and isinstance(value, str):
            value = {"name": value}
        for key in reversed(keys):
            value = {key: value}
        tree = _merged(tree, value)
    return Workload(path, _resolved(tree, path), arguments, [keys for keys, _ in changes], *hydra.values())


def _yaml() -> Any:
    return need("yaml", "bench", "omegaconf")


def _folders(config_dir: str | None) -> list[str]:
    if config_dir is None:
        return [_SHIPPED]
    if not os.path.isdir(folder := os.path.abspath(os.path.expanduser(config_dir))):
        raise FileNotFoundError(f"--config-dir {config_dir} is no folder; give the one that holds workload/NAME.yaml")
    return [os.path.join(folder, "workload"), folder, _SHIPPED]


def _names(folder: str) -> list[str]:
    found = os.listdir(folder) if os.path.isdir(folder) else []
    return sorted(os.path.splitext(name)[0] for name in found if name.endswith((".yaml", ".yml")))


def _find(name: str, folders: Sequence[str]) -> str:
    is_path = name.endswith((".yaml", ".yml"))
    endings = ("",) if is_path else (".yaml", ".yml")
    for folder in (*folders[:-1], *[os.getcwd()] * is_path, folders[-1]):
        for ending in endings:
            if os.path.isfile(path := os.path.join(folder, name + ending)):
                return path
    known = list(dict.fromkeys(one for folder in folders for one in _names(folder)))
    near = difflib.get_close_matches(name, known, 1, 0.5)
    raise FileNotFoundError(
        f"there is no workload {name!r} in {listing(folders)}; {f'did you mean {near[0]}? There' if near else 'there'} "
        f"are {listing(known, 30)}. For your own, pass --config-dir"
    )


def _composed(path: str, folders: Sequence[str], within: Path) -> dict[str, Any]:
    """Return a file, merged with the workloads in its `defaults`."""
    if path in within or len(within) > 4:
        raise ValueError(f"the defaults of {path} lead back to it, or go too deep; remove one")
    with open(path, "rb") as file:
        if len(content := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise ValueError(f"{path} is over 1 MiB, which no workload is; check the name")
    if not isinstance(own := _parsed(content, path) or {}, dict):
        raise ValueError(f"{path} must hold sections such as dataset: and reader:, not {own!r:.80}")
    names = own.pop("defaults", None) or []
    if not isinstance(names, list) or len(names) > 8 or not all(isinstance(name, str) for name in names):
        raise ValueError(f"Stoker cannot honour the defaults of {path}; they can only be a few names of workloads")
    tree: dict[str, Any] = {}
    for name in names if "_self_" in names else [*names, "_self_"]:
        tree = _merged(tree, own if name == "_self_" else _composed(_find(name, folders), folders, (*within, path)))
    return tree


def _parsed(content: bytes | str, where: str) -> Any:
    """The safe loader makes plain values only."""
    yaml = _yaml()
    try:
        root = yaml.compose(content, yaml.SafeLoader)
        # Aliases can make a small file stand for a huge tree, or an endless one.
        nodes = [(root, 0)]
        for node, depth in nodes:
            if len(nodes) > _MOST_NODES or depth > _DEEPEST:
                raise ValueError("it is too large or too deep")
            if isinstance(node, yaml.SequenceNode):
                nodes += [(item, depth + 1) for item in node.value]
            elif isinstance(node, yaml.MappingNode):
                if twice := repeats(key.value for key, _ in node.value if isinstance(key.value, str)):
                    raise ValueError(f"it has {twice[0]} twice in one section")
                nodes += [(part, depth + 1) for pair in node.value for part in pair]
            elif node and not node.style and re.fullmatch(r"[-+]?\d[\d.]*[eE][-+]?\d+", node.value):
                node.tag = "tag:yaml.org,2002:float"  # as OmegaConf reads 1e-3
            elif node and node.tag.endswith(":timestamp"):
                node.tag = "tag:yaml.org,2002:str"
        return root and yaml.SafeLoader("").construct_document(root)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not plain YAML: {error}") from None


def _value(text: str) -> Any:
    """Parse a value by Hydra's grammar, in which `off` and `007` are text and `{a:1}` is a mapping."""
    if text.lower() in (words := {"true": True, "false": False, "null": None}):
        return words[text.lower()]
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if text[:1] in ("[", "{"):
        return _parsed(re.sub(r"([{,]\s*\w+):(?=\S)", r"\1: ", text), f"the value {text:.80}")
    if not re.match(r"[-+]?0\d", text):
        for kind in (int, float):
            with suppress(ValueError):
                return kind(text)
    return text


def _merged(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _merged(below.get(key), value) for key, value in above.items()}


def _dated(text: str) -> str:
    return re.sub(r"\$\{now:([^${}]*)\}", lambda match: time.strftime(match[1]), text)


def _resolved(tree: dict[str, Any], path: str) -> dict[str, Any]:
    references = []

    def checked(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: checked(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(checked, value))
        if isinstance(value, str) and "${" in (value := _dated(value)):
            if _CALL.search(value):
                raise ValueError(
                    f"Stoker cannot honour {value!r:.80} in {path}; an interpolation may name another key, or call "
                    "oc.env, oc.select or now"
                )
            references.append(value)
        return value

    plain: dict[str, Any] = checked(tree)
    if not references:
        return plain
    omegaconf = need("omegaconf", "bench", "omegaconf")
    try:
        whole = omegaconf.OmegaConf.to_container(omegaconf.OmegaConf.create({"workload": plain}), resolve=True)
    except (omegaconf.errors.OmegaConfBaseException, RecursionError) as error:
        raise ValueError(f"{path} has an interpolation that fails: {error}") from None
    return dict(whole["workload"])
