"""Keeps the credentials in a URI out of records, logs and errors."""

import re

# ID:SECRET@, where the secret may hold a slash as AWS's do, but is no port. A name alone is a secret only in HTTP:
# elsewhere it is a user's, or that of an Azure container.
USER_INFO = r"[^\s/:@\[]{0,256}:(?!\d{1,5}/)[^\s@]{0,4096}(?:@[^\s/@]{0,256}){0,8}@"
_PASSWORD = re.compile(rf"://{USER_INFO}")
_TOKEN = re.compile(r"(https?://)[^\s/@]{1,4096}@", re.IGNORECASE)
_SIGNATURE = re.compile(r"(https?://[^\s?]{1,2048})\?[^\s'\"]*[^\s'\".,)]", re.IGNORECASE)


def without_credentials(text: str) -> str:
    """`text` is a URI, or a message that quotes some. An HTTP URL also loses its query, which may be a signature."""
    return _SIGNATURE.sub(r"\1", _TOKEN.sub(r"\1", _PASSWORD.sub("://", text)))
