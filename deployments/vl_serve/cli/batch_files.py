"""The flags of `vl-serve batch --files`, and the question and the source that they describe."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vl_engine.config.declaration import integer
from vl_engine.config.media_kwargs import PART_OPTIONS
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError
from vl_engine.sampling_params import SamplingParams, StructuredOutputsParams
from vl_serve.cli.batch_report import counted, printable, say

if TYPE_CHECKING:
    from vl_serve.batch.documents import DocumentSource
    from vl_serve.batch.provenance import Provenance
    from vl_serve.batch.question import Question

_RECORDED = ("prompt", "system_prompt", "max_tokens", "temperature")
_FOR_TEXT = ("schema", "output_format", "max_tokens", "temperature")
_OWN_FLAGS = (*_RECORDED, "per_document", "pages", "dpi", "lora")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("With --files")
    group.add_argument("--prompt", metavar="TEXT", help="What is asked about each page. An embedding model needs none.")
    group.add_argument("--system-prompt", metavar="TEXT", help="Default: the chat template's own.")
    group.add_argument("--pages", type=_typed(PART_OPTIONS["pages"]), help="Those of each file, such as 1-3,7,10-.")
    group.add_argument("--dpi", type=_typed(PART_OPTIONS["dpi"]), help="Short for mm_processor_kwargs' dpi.")
    group.add_argument("--max-tokens", type=_typed(integer()), metavar="N", help="Default: the rest of the context.")
    group.add_argument("--temperature", type=float, metavar="T", help="Default: the checkpoint's, or else 0.")
    group.add_argument("--lora", metavar="NAME", help="The adapter to use, if --lora-modules lists several.")
    group.add_argument(
        "--per-document", action="store_const", const=True, help="Asks once about all of a file's pages."
    )


def check_unused(args: argparse.Namespace) -> None:
    """For a job on a file of requests."""
    if given := [name for name in _OWN_FLAGS if getattr(args, name) is not None]:
        raise StartupError(f"--{given[0].replace('_', '-')} goes with --files. With -i, each line is a whole request.")


def question(args: argparse.Namespace, settings: EngineSettings) -> "Question":
    from vl_engine.checkpoints.checkpoint import Checkpoint
    from vl_serve.batch.question import Question

    said_to_embed = settings.runner == "pooling" or settings.convert == "embed"  # a server's card does not tell
    embeds = said_to_embed if args.server else bool(Checkpoint.from_settings(settings).config.pooling)
    if embeds and (given := [name for name in _FOR_TEXT if getattr(args, name) is not None]):
        raise StartupError(f"This model writes no text. Leave out --{given[0].replace('_', '-')}.")
    if args.prompt is None and not embeds:
        raise StartupError('--files needs a prompt, as in --prompt "Transcribe this page."')
    if args.dpi:
        settings = settings.replace(mm_processor_kwargs=settings.mm_processor_kwargs | {"dpi": args.dpi})
    constraint = args.schema and StructuredOutputsParams(json=json.dumps(read_schema(args.schema)))
    # The checkpoint's top_k and top_p were chosen for its own temperature, not for the user's.
    unlimited: dict[str, Any] = {"top_k": 0, "top_p": 1.0} if args.temperature else {}
    sampling = {name: value for name, value in unlimited.items() if name not in settings.override_generation_config}
    temperature = (args.temperature or 0.0) if args.server else args.temperature  # its checkpoint is out of sight
    params = SamplingParams(
        temperature=temperature, max_tokens=args.max_tokens, structured_outputs=constraint, **sampling
    )
    prompt, per_document = args.prompt or "", bool(args.per_document)
    asked = Question(settings, params, prompt, args.system_prompt, args.pages, per_document, embeds)
    return asked if args.server else asked.checked()


def options(args: argparse.Namespace, question: "Question", adapters: dict[str, str]) -> dict[str, Any]:
    """Those of the job's own that change an answer."""
    constraint = question.params.structured_outputs
    return {name: getattr(args, name) for name in _RECORDED} | {
        "schema": constraint and constraint.json,
        "adapter": next(iter(adapters.values()), None),
        "pages": args.pages if args.per_document else None,
    }


def source(args: argparse.Namespace, question: "Question", provenance: "Provenance") -> "DocumentSource":
    from vl_engine.checkpoints.checkpoint import Checkpoint
    from vl_engine.checkpoints.tokenizer import Tokenizer
    from vl_engine.frontend.markdown import as_markdown
    from vl_serve.batch.documents import DocumentSource
    from vl_serve.batch.listing import find_files

    files, others = find_files(args.files)
    is_converted = args.output_format and not args.server
    if is_converted and "<doctag>" in Tokenizer(Checkpoint.from_settings(question.settings)).special_ids:
        as_markdown("<doctag></doctag>")  # it raises without the extra
    if others:
        skipped = f"{counted(len(others), 'file')} with another suffix, such as {printable(others[0])}"
        say(f"Only PDFs and images are read, and not {skipped}.")
    return DocumentSource(files, question, provenance)


def read_schema(path: Path) -> dict[str, Any]:
    """It may be wrapped as in OpenAI's response_format."""
    try:
        schema = json.loads(path.expanduser().read_bytes())
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict) and "properties" not in schema:
            schema = schema[wrapper]
    if not isinstance(schema, dict):
        raise StartupError(f"{path} must hold a JSON schema, which is an object.")
    return schema


def _typed(parse: Callable[[Any], Any]) -> Callable[[str], Any]:
    def typed(word: str) -> Any:
        try:
            return parse(word)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return typed
