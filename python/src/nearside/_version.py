"""What tells one version of an object from another."""

import calendar
import contextlib
from collections.abc import Callable
from email.utils import parsedate
from typing import Any, NamedTuple


class Version(NamedTuple):
    size: int
    etag: str
    modified_s: int | None = None
    id: str | None = None

    @property
    def has_strong_etag(self) -> bool:
        """Whether `If-Match` can name it."""
        return bool(self.etag.strip('"')) and not self.etag.startswith("W/")

    def matches(self, other: "Version") -> bool:
        """The date and the id count where both sides state them. Some stores keep an ETag over other bytes."""
        pairs = (self.modified_s, other.modified_s), (self.id, other.id)
        is_alike = self.size == other.size and self.etag.strip('"') == other.etag.strip('"')
        return is_alike and all(ours is None or theirs is None or ours == theirs for ours, theirs in pairs)


def in_headers(size: int, header: Callable[[str], str | None]) -> Version:
    etag, version_id, modified_s = header("etag") or "", header("x-amz-version-id"), None
    # A pending write gets another date and id when it reaches the origin.
    if header("x-nearside-cache") == "staged":
        return Version(size, etag)
    with contextlib.suppress(ValueError, OverflowError):
        if date := parsedate(header("last-modified") or ""):
            modified_s = calendar.timegm(date)
    return Version(size, etag, modified_s, None if version_id in ("", "null") else version_id)


def in_reply(size: int, reply: Any) -> Version:
    """From what boto3 returns."""
    return in_headers(size, reply["ResponseMetadata"]["HTTPHeaders"].get)


def in_line(size: int, etag: str, line: dict[str, Any]) -> Version:
    """From a batch or a loan. An earlier node states neither date nor id."""
    date, version_id = line.get("last_modified"), line.get("version_id")
    return Version(size, etag, date if type(date) is int else None, version_id if type(version_id) is str else None)
