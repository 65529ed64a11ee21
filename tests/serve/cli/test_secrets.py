"""No secret on a command line stays in `ps`, or reaches a message."""

import subprocess
import sys

import pytest

from vl_engine.credentials import without_credentials
from vl_serve.cli import main

SHOW_COMMAND_LINE = """
import os, psutil
from vl_serve.cli import main, serve
serve.run = lambda args: print(*psutil.Process().cmdline(), "|", *args.api_key, os.environ["HF_TOKEN"])
main()
"""


def test_keys_tokens_and_credentials_leave_the_process_list_and_still_take_effect():
    flags = ["--api-key", "one-secret", "two-secret", "--hf_token=hub-secret", "--port", "0"]
    command = [sys.executable, "-c", SHOW_COMMAND_LINE, "serve", "s3://id:uri-secret@bucket/model", *flags]
    shown, _, used = subprocess.run(command, capture_output=True, text=True, check=True).stdout.rpartition("|")
    assert "serve s3://bucket/model --api-key *** *** --hf_token=*** --port 0" in shown and "secret" not in shown
    assert used.split() == ["one-secret", "two-secret", "hub-secret"]


def test_an_error_quotes_a_uri_without_its_credentials(capsys):
    assert main(["plan", "s3://id:secret@bucket/model", "--gpu", "l4"]) == 1
    assert main(["serve", "demo", "--allowed-lora-sources", "s3://id:secret@bucket/adapters"]) == 1
    errors = capsys.readouterr().err
    assert "s3://bucket/model" in errors and "s3://bucket/adapters" in errors and "secret" not in errors


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://ID:a/b+c@bucket/a@2x.png", "s3://bucket/a@2x.png"),
        ("ftp://me:p@ss@host/file", "ftp://host/file"),
        ("Cannot read 'https://token@host/a?X-Amz-Signature=1&b=2'.", "Cannot read 'https://host/a'."),
        ("gs://a:b@one and s3://c:d@two", "gs://one and s3://two"),
        ("s3://bucket/10:30@home/why?.pdf", None),
        ("http://host:8000/a@2x.png", None),
        ("http://[::1]:8000/a@2x.png", None),
        ("abfs://container@account.dfs.core.windows.net/a", None),
    ],
)
def test_only_the_credentials_are_taken_out(text, expected):
    assert without_credentials(text) == (expected or text)
