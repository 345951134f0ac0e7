def split(url: str) -> tuple[str, str]:
    """The bucket and the key of an `s3://` URL. The key is taken as written: `?`, `#` and `%` mean nothing in it."""
    bucket, _, key = str(url).removeprefix("s3://").partition("/")
    if not str(url).startswith("s3://") or not bucket:
        raise ValueError(f"{url!r} is not of the form s3://BUCKET/PREFIX")
    return bucket, key


def split_object(url: str) -> tuple[str, str]:
    """The same for an object. It runs for each sample, and so does not call `split`."""
    bucket, _, key = url[5:].partition("/")
    if not (key and bucket and url[:5] == "s3://"):
        raise ValueError(f"{url!r} is not of the form s3://BUCKET/KEY")
    return bucket, key
