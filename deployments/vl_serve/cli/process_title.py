"""Takes secrets out of this process's command line, which every user of the machine can read with `ps`."""

import argparse
import sys

from setproctitle import setproctitle

from vl_engine.credentials import without_credentials

_MASK = "***"


def hide_secrets(args: argparse.Namespace) -> None:
    keys = getattr(args, "api_key", None) or ()
    secrets = {*([keys] if isinstance(keys, str) else keys), args.environment.get("HF_TOKEN")}

    def masked(word: str) -> str:
        flag, _, value = word.partition("=")
        if word in secrets:
            return _MASK
        return f"{flag}={_MASK}" if flag.startswith("-") and value in secrets else without_credentials(word)

    if (shown := list(map(masked, sys.orig_argv))) != sys.orig_argv:
        setproctitle(" ".join(shown))
