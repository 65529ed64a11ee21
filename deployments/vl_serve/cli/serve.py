"""`vl-serve serve`."""

import argparse
import os

from vl_engine.config.settings import EngineSettings
from vl_serve.cli import flags
from vl_serve.fleet.settings import FleetSettings
from vl_serve.settings import LaunchSettings, ServiceSettings, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    flags.add_model(parser)
    flags.add_api_key(
        parser, "The keys that requests must bring. Prefer VL_SERVE_API_KEY, which stays out of the shell's history."
    )
    flags.add_settings(parser, "This machine", LaunchSettings.declarations())
    flags.add_settings(parser, "Model, prompts and media", EngineSettings.declarations())
    flags.add_settings(parser, "HTTP", ServiceSettings.declarations())
    flags.add_settings(parser, "Queueing, failover and adapters", FleetSettings.declarations())


def run(args: argparse.Namespace) -> int:
    from vl_serve.http.keys import KEY_VARIABLES
    from vl_serve.local.launcher import serve_until_stopped

    settings = Settings.from_mapping(flags.given(args, EngineSettings, ServiceSettings, FleetSettings))
    launch = LaunchSettings.from_mapping(flags.given(args, LaunchSettings))
    if args.api_key:
        os.environ[KEY_VARIABLES[0]] = ",".join(args.api_key)  # the replicas inherit it, and Serve never sees it
    serve_until_stopped(settings, launch, args.when_ready)
    return 0
