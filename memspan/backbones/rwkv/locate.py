"""Finds the files of a checkpoint, on disk or on the Hub."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from memspan.errors import InputError
from memspan.files import download_hub_file, require_file

_UNSHARDED_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


def locate_checkpoint_files(target: str, revision: str | None) -> list[Path]:
    path, parts = Path(target).expanduser(), target.split("/")
    if path.is_dir():
        return _locate_safetensors(target, lambda name: require_file(path / name))
    if re.fullmatch(r"\w[\w.-]*", parts[0]) and not Path(parts[0]).exists():
        repository = "/".join(parts[:2])
        if len(parts) > 2:
            return [download_hub_file(repository, "/".join(parts[2:]), revision=revision)]
        if len(parts) == 2 and path.suffix not in (".pth", ".safetensors"):
            return _locate_safetensors(target, lambda name: download_hub_file(repository, name, revision=revision))
    return [require_file(path)]


def _locate_safetensors(target: str, fetch_file: Callable[[str], Path]) -> list[Path]:
    try:
        return [fetch_file(_UNSHARDED_FILE)]
    except InputError as unsharded_error:
        try:
            index_path = fetch_file(_INDEX_FILE)
        except InputError:
            raise InputError(
                f"{unsharded_error}. For a .pth checkpoint, name the file: {target}/FILE.pth"
            ) from unsharded_error
    try:
        shard_names = sorted(set(json.loads(index_path.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index_path} is not an index of safetensors shards") from error
    return [fetch_file(name) for name in shard_names]
