"""Says whether a model fits some GPUs, and compares the ways to spread it over them."""

import argparse
import json

from vl_engine.config.declaration import integer
from vl_engine.config.settings import EngineSettings
from vl_engine.planning.gpus import GPUS
from vl_serve.cli import flags
from vl_serve.fleet.settings import FleetSettings
from vl_serve.settings import LaunchSettings, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_argument", metavar="MODEL", help="A hub id or a folder. Only its config is read.")
    parser.add_argument(
        "--gpu", required=True, help=f"The card's memory, such as 16GB, or its name: {', '.join(GPUS)}."
    )
    parser.add_argument(
        "--gpus", type=count, default=1, help="How many of them there are. Default: as many as the flags use."
    )
    parser.add_argument("--json", action="store_true", help="Prints the plan as JSON.")
    parser.epilog = "The exit status is 1 if the model does not fit. --config also takes a Serve config."
    parser.set_defaults(reads_serve_config=True)
    flags.add_settings(parser, "Model, prompts and media", EngineSettings.declarations())
    flags.add_settings(parser, "The other flags of `serve`", flags.server_settings())
    flags.add_api_key(parser)


def count(text: str) -> int:
    return integer()(text)


def run(args: argparse.Namespace) -> int:
    from vl_engine.planning.plan import make_plan  # it imports torch

    replicas = LaunchSettings.from_mapping(flags.given(args, LaunchSettings)).data_parallel_size
    settings = Settings.from_mapping(flags.given(args, EngineSettings, FleetSettings))
    plan = make_plan(settings.engine, args.gpu, args.gpus, replicas)
    print(json.dumps(plan.as_json(), indent=2) if args.json else plan)
    return 0 if plan.fits else 1
