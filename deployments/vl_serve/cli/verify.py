"""Runs prompts through transformers and through the engine, and names the first stage that differs."""

import argparse
import asyncio
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.checkpoints.tokenizer import Tokenizer
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError
from vl_engine.lora.store import AdapterStore, adapter_folder
from vl_engine.protocol.adapter import Adapter
from vl_serve.cli import flags
from vl_serve.verify import cases

if TYPE_CHECKING:
    from vl_serve.verify.stages import Finding

# With these, the two sides would differ by design, or nothing would change.
_NOT_OFFERED = ("chat_template", "load_format", "generation_config", "override_generation_config", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="A question to compare on, in place of the built-in conversations.")
    add("--image", nargs="+", action="extend", default=[], help="Files or URLs that go before the question.")
    add("--conversations", type=Path, metavar="FILE", help="A JSONL file of chat requests to compare on.")
    add("--max-tokens", type=int, default=32, help="The longest answer to compare. Default: %(default)s.")
    add("--reference-device", metavar="DEVICE", help="Where transformers runs, such as cpu. Default: with the engine.")
    flags.add_api_key(parser)
    flags.add_settings(parser, "engine", [d for d in EngineSettings.declarations() if d.name not in _NOT_OFFERED])


def run(args: argparse.Namespace) -> int:
    """1 if a stage differs. A near-tie is no failure."""
    settings = EngineSettings.from_mapping(flags.given(args, EngineSettings))
    if not importlib.util.find_spec("torchvision"):
        raise StartupError("transformers' processors need torchvision: pip install 'vl-serve[verify]'.")
    chosen = cases.from_file(args.conversations) if args.conversations else []
    if args.prompt or args.image:
        chosen.append(cases.typed(args.prompt or "Describe this picture.", args.image))
    worst = {}
    for name, findings in _compare_each(settings, chosen, args.max_tokens, args.reference_device):
        print(f"\n{name}", flush=True)
        for finding in findings:
            print(f"  {finding.stage:<18}{finding.verdict:<10}{finding.detail}", flush=True)
            worst[name] = finding
            if finding.verdict == "DIFFERS":  # every later stage would differ because of it
                break
    faults = [f"{name} ({finding.stage})" for name, finding in worst.items() if finding.verdict == "DIFFERS"]
    ties = [name for name, finding in worst.items() if finding.verdict == "near-tie"]
    print(f"\n{len(worst) - len(faults)} of {len(worst)} conversations match transformers.")
    if ties:
        print(f"Near-ties, where rounding picks the token and neither side is wrong: {', '.join(ties)}.")
    if faults:
        print(f"The first stage that differs: {', '.join(faults)}.")
    return int(bool(faults))


def _compare_each(
    settings: EngineSettings, chosen: list[cases.Case], max_tokens: int, reference_device: str | None
) -> Iterator[tuple[str, Iterator["Finding"]]]:
    """Each listed adapter in turn, or the model if there is none."""
    checkpoint = Checkpoint.from_settings(settings)
    settings = settings.replace(revision=checkpoint.revision)
    chosen = chosen or cases.built_in(checkpoint.family.takes_video)
    if (settings.lora_modules or checkpoint.adapter) and not importlib.util.find_spec("peft"):
        raise StartupError("transformers applies adapters through PEFT: pip install 'vl-serve[verify]'.")
    if not settings.lora_modules:
        yield from _compare(settings, checkpoint, chosen, max_tokens, reference_device)
        return
    if checkpoint.adapter:
        raise StartupError("verify takes an adapter as the model or in --lora-modules, and not both.")
    with closing(AdapterStore(checkpoint, settings)) as store:
        for adapter in store.add_listed():
            for name, findings in _compare(settings, checkpoint, chosen, max_tokens, reference_device, adapter):
                yield f"{adapter.name}: {name}", findings


def _compare(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    chosen: list[cases.Case],
    max_tokens: int,
    reference_device: str | None,
    adapter: Adapter | None = None,
) -> Iterator[tuple[str, Iterator["Finding"]]]:
    """The engine, our encoder and transformers take the device in turn, so one copy of the model need fit."""
    import torch

    from vl_serve.verify import ours, stages

    tokenizer = Tokenizer(checkpoint)
    if pools := checkpoint.config.pooling is not None:
        from vl_serve.verify import pooling

        asked = asyncio.run(pooling.build(settings, checkpoint, tokenizer, chosen, adapter))
        _say("Answering with the engine")
        info, pooled = asyncio.run(pooling.answer(settings, tokenizer, asked))
    else:
        asked = asyncio.run(ours.build(settings, checkpoint, tokenizer, chosen, max_tokens, adapter))
        _say("Answering with the engine")
        info, answers = asyncio.run(ours.answer(settings, tokenizer, asked))
    dtype, device = getattr(torch, info.dtype), "cpu" if info.device == "cpu" else "cuda"
    embeddings = ours.embed(checkpoint, asked, dtype, torch.device(device), settings.attention_backend)

    _say("Loading the model in transformers")
    import transformers

    from vl_serve.verify.reference import TransformersModel

    folder = checkpoint.adapter.folder if checkpoint.adapter else None
    if adapter:
        folder = adapter_folder(settings.lora_modules[adapter.name], settings)
    kind = pooling.PoolingReference if pools else TransformersModel
    reference = kind(checkpoint, dtype, reference_device or device, folder)
    print(f"{settings.model} in {info.dtype} on {info.device}, against transformers {transformers.__version__}")

    def findings(index: int) -> Iterator["Finding"]:
        one = asked[index]
        batch = reference.process(one)
        levels = max(checkpoint.pixels.std)
        yield from stages.compare_inputs(
            ours.inputs(checkpoint, one), reference.inputs(one, batch), levels, tokenizer.decode
        )
        if pools:
            yield from pooling.compare_outputs(embeddings[index], pooled[index], *reference.outputs(one, batch, []))
        else:
            theirs, exact = reference.outputs(one, batch, answers[index].token_ids)
            yield from stages.compare_outputs(embeddings[index], answers[index], theirs, exact, tokenizer.decode)

    yield from zip((case.name for case in chosen), map(findings, itertools.count()), strict=False)


def _say(step: str) -> None:
    print(f"{step}...", file=sys.stderr, flush=True)
