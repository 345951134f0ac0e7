"""The objects under a prefix."""

from collections.abc import Iterator
from typing import NamedTuple

from nearside._session import Session

_NOTES = ".nearside/"


class Listed(NamedTuple):
    key: str
    size: int
    etag: str
    modified_s: int


def objects_under(session: Session, bucket: str, prefix: str) -> Iterator[Listed]:
    """Without the markers of folders, and without nearside's own notes, which a node may hide and a store does not."""
    for page in session.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        for entry in page.get("Contents", []):
            key, size = entry["Key"], entry["Size"]
            if not key.startswith(prefix):
                raise ValueError(f"the store lists {key!r} under s3://{bucket}/{prefix}")
            is_note = key.startswith(_NOTES) and not prefix.startswith(_NOTES)
            if not is_note and (size or not key.endswith("/")):
                yield Listed(key, size, entry.get("ETag", ""), int(entry["LastModified"].timestamp()))
