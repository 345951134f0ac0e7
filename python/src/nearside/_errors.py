"""The store's refusals as botocore's `ClientError`, naming the object."""

import contextlib
from typing import Any
from xml.etree import ElementTree

from botocore.exceptions import ClientError


def refusal(bucket: str, key: str, status: int, fields: dict[str, Any]) -> ClientError:
    """Never one of boto3's subclasses: they cannot be pickled, so a `DataLoader` could not hand them on."""
    message = f"s3://{bucket}/{key}: {fields.get('Message') or 'refused'}"
    error = {"Code": str(status)} | fields | {"Message": message, "BucketName": bucket, "Key": key}
    response: Any = {"Error": error, "ResponseMetadata": {"HTTPStatusCode": status}}
    return ClientError(response, "GetObject")


def in_document(bucket: str, key: str, status: int, document: bytes) -> ClientError:
    fields = {}
    # An encoding that the document declares may be unknown, or one that the parser does not take.
    with contextlib.suppress(ElementTree.ParseError, LookupError, ValueError):
        fields = {child.tag: child.text or "" for child in ElementTree.fromstring(document)}
    return refusal(bucket, key, status, fields)


def named(bucket: str, key: str, error: ClientError) -> ClientError:
    return refusal(bucket, key, status_of(error), dict(error.response.get("Error", {})))


def status_of(error: ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]
