"""Small runs to export, and ways to change an exported zip."""

import hashlib
import json
import shutil
import zipfile
from pathlib import Path

from support import TESTS

INDEX = "clefkit-export.json"


def copy_stored(name):
    """Copy the runs of a release into the working folder."""
    shutil.copytree(TESTS / "stored" / name, Path.cwd(), dirs_exist_ok=True)


def entries_of(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(file, entries, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return Path(file)


def edit_json(entries, ending, edit):
    """Edit the last record with this ending, and keep the index true to it."""
    name = [one for one in entries if one.endswith(ending)][-1]
    record = json.loads(entries[name])
    edit(record)
    put(entries, name, json.dumps(record).encode())


def put(entries, name, content):
    entries[name] = content
    if name != INDEX:
        listed = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        edit_json(entries, INDEX, lambda index: index["files"].update({name: listed}))


def snapshot(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
