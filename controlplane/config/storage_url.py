"""Parse LOADLINE_STORAGE_URL into an entry for Django's STORAGES. The URL may hold a secret, so no error quotes it."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from apps.core.errors import Invalid

_FORMS = "s3://[KEY:SECRET@]BUCKET[/PREFIX][?endpoint_url=URL&region=NAME] or file:///FOLDER"


def folder_settings(folder: Path) -> dict[str, Any]:
    return {"BACKEND": "apps.core.storage.local.DurableStorage", "OPTIONS": {"location": folder}}


def parse(url: str) -> dict[str, Any]:
    try:
        parts = urlsplit(url.strip(), allow_fragments=False)
        _require(parts.scheme in ("s3", "file"), f"must look like {_FORMS}")
        return _parse_s3_url(parts) if parts.scheme == "s3" else _parse_file_url(parts)
    except ValueError:
        raise Invalid(f"LOADLINE_STORAGE_URL must look like {_FORMS}, with a valid address in it.") from None


def _require(condition: object, message: str) -> None:
    if not condition:
        raise Invalid(f"LOADLINE_STORAGE_URL {message}.")


def _parse_file_url(parts: SplitResult) -> dict[str, Any]:
    path = unquote(parts.path)
    is_plain = not parts.netloc and not parts.query and path.startswith("/") and path.isprintable()
    _require(is_plain, "must name a folder by its whole path, after three slashes: file:///FOLDER")
    return folder_settings(Path(path))


def _parse_s3_url(parts: SplitResult) -> dict[str, Any]:
    credentials, at, bucket = parts.netloc.rpartition("@")
    _require(
        re.fullmatch(r"[\w.-]{1,255}", bucket, re.ASCII) and "@" not in parts.path,
        "must name a bucket, as in s3://KEY:SECRET@BUCKET, with special characters in the secret percent-encoded "
        "(%2F for a slash). A server's address goes in ?endpoint_url=",
    )
    prefix = unquote(parts.path).strip("/")
    _require(not prefix or not {"", ".", ".."} & set(prefix.split("/")), "has an empty or dotted part in its prefix")
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    _require(query.keys() <= {"endpoint_url", "region"}, "takes only the options endpoint_url and region")
    options: dict[str, Any] = {"bucket_name": bucket, "location": prefix}
    if "endpoint_url" in query:
        endpoint = options["endpoint_url"] = query["endpoint_url"]
        is_address = re.fullmatch(r"https?://([a-zA-Z0-9.-]+|\[[0-9a-fA-F:]+\])(:\d+)?(/[\w./-]*)?", endpoint, re.ASCII)
        _require(
            is_address and urlsplit(endpoint).port != 0,
            "needs an endpoint_url like https://HOST:PORT, with no credentials or underscore in its host",
        )
    if "region" in query:
        _require(re.fullmatch(r"[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*", query["region"]), "needs a region like eu-west-1")
        options["region_name"] = query["region"]
    if at:
        key, _, secret = map(unquote, credentials.partition(":"))
        _require(key and secret and re.fullmatch(r"[ -~]+", key), "needs both parts of KEY:SECRET, or neither")
        # Otherwise boto3 would combine them with a token or a profile from the environment.
        options |= {"access_key": key, "secret_key": secret, "security_token": None, "session_profile": None}
    return {"BACKEND": "apps.core.storage.s3.BucketStorage", "OPTIONS": options}
