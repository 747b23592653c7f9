"""`export.json`, the manifest. It is written last, so an export that has one is complete."""

import hashlib
from datetime import datetime
from pathlib import Path

import msgspec
from xxhash import xxh3_64

from explorank.models.errors import InputError

MANIFEST_NAME = "export.json"
EXPORT_FORMAT_VERSION = 1


class Manifest(msgspec.Struct):
    """The metadata of an export. The field names are the file's keys."""

    format: int
    exported_at: datetime
    uncited_since: datetime  # older decisions have expired unless a rating cites them
    features: list[str]
    rating_count: int  # the store's approximate count, which decides when models are derived again
    rows: dict[str, int]  # by table path
    checksums: dict[str, str]  # of the files under store/, by relative path
    sequence_head: int = 0  # the latest position of the choice sequence


def is_export(path: str | Path) -> bool:
    """Returns whether `path` is an export directory, complete or not."""
    return Path(path, MANIFEST_NAME).is_file() or Path(path, "store", "entries").is_dir()


def compute_checksums(directory: Path) -> dict[str, str]:
    """Returns the XXH3 of each file under store/, by relative path."""
    checksums = {}
    for path in sorted(directory.glob("store/*/*.parquet")):
        with path.open("rb") as file:
            checksums[path.relative_to(directory).as_posix()] = hashlib.file_digest(file, xxh3_64).hexdigest()
    return checksums


def write_manifest(manifest: Manifest, directory: Path) -> None:
    """Writes the manifest, which marks the export as complete."""
    (directory / MANIFEST_NAME).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def read_manifest(directory: Path) -> Manifest:
    """Reads the manifest. Raises `InputError` if it is missing, invalid or of a later format."""
    try:
        manifest = msgspec.json.decode((directory / MANIFEST_NAME).read_bytes(), type=Manifest)
    except OSError, msgspec.DecodeError:
        raise InputError(
            f"{directory} has no readable {MANIFEST_NAME}, so it is not a complete export; "
            "write one with `explorank export`"
        ) from None
    if manifest.format > EXPORT_FORMAT_VERSION:
        raise InputError(
            f"{directory} has format {manifest.format} and this release reads up to {EXPORT_FORMAT_VERSION}; "
            "upgrade to a later release"
        )
    return manifest
