"""The `vl-serve` command. A subcommand's module is imported only when it runs."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import metadata

from vl_engine.config.declaration import all_problems
from vl_engine.credentials import without_credentials
from vl_engine.errors import EngineError, RequestError, StartupError
from vl_serve.cli import flags
from vl_serve.cli.command_line import read_command_line
from vl_serve.cli.peer_help import peer_help
from vl_serve.cli.process_title import hide_secrets

# Each module has `add_arguments(parser)` and `run(args) -> int`.
COMMANDS = {
    "serve": ("vl_serve.cli.serve", "Serve a model on this machine."),
    "batch": ("vl_serve.cli.batch", "Read a folder of documents, or answer a file of requests, offline."),
    "plan": ("vl_serve.cli.plan", "Say whether a model fits some GPUs, and with how much KV cache."),
    "bench": ("vl_serve.cli.bench", "Measure any OpenAI-compatible server."),
    "verify": ("vl_serve.cli.verify", "Compare a model's answers with transformers', stage by stage."),
    "doctor": ("vl_serve.cli.doctor", "Test this machine's kernels and memory, for a bug report."),
}
_INTERRUPTED = 130


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Reports all problems at once. An unknown or refused flag ends the program; bad values raise StartupError."""
    package = metadata("vl-serve")
    parser = argparse.ArgumentParser(prog="vl-serve", description=f"{package['Summary']}.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=package["Version"])
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        for name, (_, help) in COMMANDS.items()
    }
    if (name := _command_name(argv)) not in COMMANDS:
        return parser.parse_args(argv)  # it prints the help, the version or the error, and exits
    command, module = parsers[name], importlib.import_module(COMMANDS[name][0])
    module.add_arguments(command)
    if {"-h", "--help"} & {word.partition("=")[0] for word in argv}:
        print(command.format_help())
        if flags.offered(command):
            print(peer_help() if "--help=all" in argv else "--help=all also lists the flags of vLLM and LMDeploy.")
        command.exit()

    words, others = read_command_line(command, argv[1:])
    if others.refusals:
        problems = without_credentials(all_problems([*others.refusals, *others.bad_values]))
        command.exit(2, f"{command.prog}: {problems}\n")
    if others.bad_values:
        raise StartupError(all_problems(others.bad_values))
    args, extra = command.parse_known_args(words)
    if extra:
        command.exit(2, f"{command.prog}: Too many arguments; a value with spaces needs quotes.\n")
    for reason, names in others.unused.items():
        print(f"{command.prog}: Ignoring {', '.join(names)}. {reason}", file=sys.stderr)
    vars(args).update(others.settings, subcommand=name, run_subcommand=module.run, environment=others.environment)
    return args


def _command_name(argv: Sequence[str]) -> str:
    return {"run-batch": "batch"}.get(argv[0], argv[0]) if argv else ""  # vLLM's name


def main(argv: Sequence[str] | None = None, when_ready: Callable[[str], None] | None = None) -> int:
    """`serve` calls `when_ready` with its URL."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        args = parse(argv)
        hide_secrets(args)
        args.when_ready = when_ready
        os.environ.update(args.environment)
        return args.run_subcommand(args)
    except (StartupError, RequestError, EngineError, OSError) as error:
        print(f"vl-serve {_command_name(argv)}: {without_credentials(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
