"""The S3 store. Credentials, region and endpoint come from the standard AWS variables."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.config import Config

from tidetune.core.errors import ConflictError, InputError, StorageError, UnavailableError
from tidetune.core.utils.retry import call_with_retry

_CREDENTIALS_HINT = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
# CopyObject accepts 5 GB, but a smaller part responds within the read timeout.
_COPY_CONFIG = TransferConfig(multipart_threshold=2**28, multipart_chunksize=2**27)
_ERROR_MESSAGES = {
    "NoSuchBucket": "the bucket does not exist. Create it, or correct its name.",
    "InvalidBucketName": "that is not a valid bucket name.",
    "InvalidAccessKeyId": f"the access key is not known. {_CREDENTIALS_HINT}",
    "SignatureDoesNotMatch": f"the secret key is wrong. {_CREDENTIALS_HINT}",
    "ExpiredToken": "the credentials have expired. Renew them.",
    "AccessDenied": "access is denied. Allow these credentials to list, get, put and delete there.",
}


class S3Store:
    def __init__(self, uri: str) -> None:
        self._bucket, _, prefix = uri[len("s3://") :].strip("/").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self.uri = f"s3://{self._bucket}/{prefix}".rstrip("/")
        # Few attempts, so that a wrong endpoint fails fast. `call_with_retry` handles outages.
        config = Config(
            connect_timeout=3,
            read_timeout=30,
            retries={"mode": "standard", "total_max_attempts": 2},
        )
        with self._translate_errors():
            self._client = boto3.Session().client("s3", config=config)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        # Pickle only the URI. Each process reads credentials from its own environment.
        return S3Store, (self.uri,)

    def get(self, key: str) -> bytes:
        return self.get_with_etag(key)[0]

    def get_with_etag(self, key: str) -> tuple[bytes, str]:
        """Return the object at `key` and its ETag, for `compare_and_swap`."""
        with self._translate_errors(key):
            response = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)
            return response["Body"].read(), response["ETag"]

    def download(self, key: str, path: Path) -> None:
        """Copy the object at `key` to `path` without holding it in memory."""
        with self._translate_errors(key), path.open("wb") as file:
            response = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)
            shutil.copyfileobj(response["Body"], file)

    def exists(self, key: str) -> bool:
        # List instead of HEAD: a HEAD error response has no body with the error code.
        with self._translate_errors():
            listing = self._client.list_objects_v2(
                Bucket=self._bucket, Prefix=self._prefix + key, MaxKeys=1
            )
        return any(entry["Key"] == self._prefix + key for entry in listing.get("Contents", []))

    def put(self, key: str, content: bytes, *, exclusive: bool = False) -> None:
        if exclusive:
            self.compare_and_swap(key, content, None)
        else:
            self._put_object(key, content)

    def move(self, source: str, destination: str) -> None:
        if not self.exists(source):
            raise FileNotFoundError(source)
        with self._translate_errors(source):
            original = {"Bucket": self._bucket, "Key": self._prefix + source}
            self._client.copy(
                original, self._bucket, self._prefix + destination, Config=_COPY_CONFIG
            )
        # Retry only the delete: after a lost response, a repeated move would find no source.
        call_with_retry(lambda: self.delete(source))

    def compare_and_swap(self, key: str, content: bytes, etag: str | None) -> str:
        """Write `key` if its ETag is `etag` (None: if it is absent). Return the new ETag."""
        try:
            return self._put_object(
                key, content, **({"IfMatch": etag} if etag else {"IfNoneMatch": "*"})
            )
        except ConflictError:
            # If the response to a successful write is lost, the retry conflicts with that write.
            stored_content, stored_etag = self.get_with_etag(key)
            if stored_content != content:
                raise
            return stored_etag

    def list_sizes(self, directory: str = "") -> dict[str, int]:
        return {
            entry["Key"].removeprefix(self._prefix): entry["Size"]
            for page in self._list_pages(directory)
            for entry in page.get("Contents", [])
        }

    def list_directories(self, directory: str) -> list[str]:
        return sorted(
            entry["Prefix"].split("/")[-2]
            for page in self._list_pages(directory, Delimiter="/")
            for entry in page.get("CommonPrefixes", [])
        )

    def delete(self, key: str) -> None:
        with self._translate_errors(key):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    def _put_object(self, key: str, content: bytes, **condition: str) -> str:
        with self._translate_errors(key):
            return self._client.put_object(
                Bucket=self._bucket, Key=self._prefix + key, Body=content, **condition
            )["ETag"]

    def _list_pages(self, directory: str, **options: str) -> list[Any]:
        prefix = self._prefix + (f"{directory}/" if directory else "")
        with self._translate_errors():
            paginator = self._client.get_paginator("list_objects_v2")
            return list(paginator.paginate(Bucket=self._bucket, Prefix=prefix, **options))

    @contextmanager
    def _translate_errors(self, key: str = "") -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise self._translate_client_error(error, key) from error
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            raise InputError(f"No credentials for {self.uri}. {_CREDENTIALS_HINT}") from error
        except (exceptions.ParamValidationError, exceptions.ProfileNotFound, ValueError) as error:
            reason = " ".join(str(error).split())[:160]
            raise InputError(f"Cannot open {self.uri}: {reason}") from error
        except exceptions.BotoCoreError as error:
            raise UnavailableError(
                f"Cannot reach {self.uri} ({type(error).__name__}). "
                "Check the network and AWS_ENDPOINT_URL."
            ) from error

    def _translate_client_error(self, error: exceptions.ClientError, key: str) -> Exception:
        code = error.response["Error"].get("Code", "")
        status = error.response["ResponseMetadata"].get("HTTPStatusCode", 0)
        if code == "NoSuchKey":
            return FileNotFoundError(key)
        if code in _ERROR_MESSAGES:
            return InputError(f"Cannot use {self.uri}: {_ERROR_MESSAGES[code]}")
        if status == 412:
            return ConflictError(f"Another process has written {self.uri}/{key}.")
        if status == 507:
            return StorageError(f"Cannot write {self.uri}/{key}: the storage is full.")
        if status >= 500 or status in (408, 409, 429):
            return UnavailableError(f"{self.uri} returned {status} {code}.")
        return StorageError(f"{self.uri} refused a request: {status} {code}.")
