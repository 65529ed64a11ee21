"""Turns the media that a prompt names into `Media`, with the checkpoint's defaults and the server's limits."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.input_settings import MEDIA_PER_PROMPT, InputSettings
from vl_engine.errors import PromptTooLargeError, RequestError, StartupError
from vl_engine.inputs.media.budget import ByteBudget, reporting_reads
from vl_engine.inputs.media.document_cache import DocumentCache
from vl_engine.inputs.media.options import MediaOptions, PromptOptions
from vl_engine.inputs.media.reader import PromptMediaReader, ReadContext, UnsizedVideo, gather_or_cancel
from vl_engine.inputs.media.reference import MediaRef
from vl_engine.inputs.media.video import VideoSampler
from vl_engine.models import pooling
from vl_engine.protocol.request import Media

_VIDEO_SHARE = 0.75  # of the context, that a prompt's videos are scaled down to fit unless it asks otherwise


class MediaLoader:
    """Fetches, checks and hashes media. `trusted` is for a user's own script, which may read any file and address."""

    def __init__(self, settings: InputSettings, checkpoint: Checkpoint, trusted: bool) -> None:
        self.settings, self.trusted = settings, trusted
        self.family, self.vision = checkpoint.family, checkpoint.config.vision
        self.videos = VideoSampler(settings)
        self.limits = MEDIA_PER_PROMPT | settings.limit_mm_per_prompt
        if not self.family.takes_video:
            self.limits["video"] = 0
        allowed = settings.allowed_local_media_path
        folder = Path(allowed).expanduser() if allowed else None
        if folder and not folder.is_dir():
            raise StartupError(f"allowed_local_media_path must be a folder (got {allowed!r}).")
        self.read_context = ReadContext(
            settings,
            trusted,
            folder,
            self.limits,
            self.family.takes_video,
            self.vision,
            self.videos,
            DocumentCache(settings),
        )
        given, cap = checkpoint.processor_options(settings), checkpoint.max_pixels(settings)
        if given.get("min_pixels", 0) > cap:
            raise StartupError(f"In mm_processor_kwargs, min_pixels must be at most max_pixels ({cap}).")
        options = MediaOptions(
            resize_rule=checkpoint.family.resize_rule(),
            max_frame_pixels=checkpoint.pixels.max_frame_pixels,
            temporal_patch_size=self.vision.temporal_patch_size,
            do_image_splitting=checkpoint.pixels.do_image_splitting,
            cap=cap,
            frame_cap=settings.max_video_frames,
            min_pixels=min(checkpoint.pixels.min_pixels, cap),
        )
        video = dataclasses.replace(options, samples_both_ends=checkpoint.pixels.samples_both_ends)
        if checkpoint.config.pooling:
            options, video = _with_pooling_recipe(options, video)
        elif clip := checkpoint.pixels.clip:
            video = dataclasses.replace(video, clip=clip, min_pixels=1)
        try:
            below_cap = {name: value for name, value in given.items() if name != "max_pixels"}
            self.defaults = PromptOptions(self.family, options, video).overlaid(below_cap, settings.media_io_kwargs)
        except RequestError as error:
            raise StartupError(str(error)) from None

    def check_counts(self, refs: Sequence[MediaRef], param: str) -> None:
        for kind, count in Counter(ref.kind for ref in refs).items():
            if kind == "video" and not self.family.takes_video:
                raise RequestError(f"{self.family.title} models take no video. Send its frames as images.", param)
            if count > self.limits[kind]:
                raise PromptTooLargeError(
                    f"At most {self.limits[kind]} {kind}(s) may be given in one prompt, counting all turns "
                    f"(limit_mm_per_prompt); this one has {count}.",
                    param,
                )
        most = self.settings.max_video_frames
        for ref in refs:
            if ref.is_frame_list and (getattr(ref.source, "ndim", 4) != 4 or not 0 < len(ref.source) <= most):
                raise RequestError(f"{ref.param} must have from 1 to {most} frames (max_video_frames).", ref.param)
            if ref.kind == "video" and max(ref.options.nframes or 0, ref.options.min_frames) > max(most, 4):
                raise RequestError(f"{ref.param} may ask for at most {most} frames (max_video_frames).", ref.param)

    async def load(self, refs: Sequence[MediaRef], salt: bytes, context: int) -> tuple[list[list[Media]], float, int]:
        """Each reference's media, the seconds until the last download ended, and the bytes read.

        `context` is in tokens.
        """
        reader = PromptMediaReader(self.read_context, salt, Counter(ref.kind for ref in refs))
        found = await gather_or_cancel(map(reader.media, refs))
        return _sized(found, context, self.vision.token_side), reader.fetch_s, reader.budget.spent


class MediaSource(Protocol):
    """Stands in for `MediaLoader.load` where some of a prompt's media have been read already."""

    async def load(self, refs: Sequence[MediaRef], context: int) -> tuple[list[list[Media]], float, int]: ...


class MemoizedLoader:
    """Loads several selections of one conversation's media. Each file is read once, and all under one deadline.

    Later references are read first. Files that are then dropped have been read too, so twice max_media_bytes may be.
    """

    def __init__(self, loader: MediaLoader, salt: bytes) -> None:
        self._loader, self._reader = loader, PromptMediaReader(loader.read_context, salt, Counter())
        self._total = ByteBudget(2 * loader.settings.max_media_bytes)
        self._found: dict[int, list[Media] | UnsizedVideo | RequestError] = {}  # by the reference's id
        self._sizes: dict[int, int] = {}
        self._fetch_s = 0.0

    async def load(self, refs: Sequence[MediaRef], context: int) -> tuple[list[list[Media]], float, int]:
        """As `MediaLoader.load`. The caller keeps the references alive."""
        await gather_or_cancel(self._read(ref) for ref in reversed(refs) if id(ref) not in self._found)
        size = sum(self._sizes[id(ref)] for ref in refs)
        ByteBudget(self._loader.settings.max_media_bytes).check(size, refs[-1].param)
        found = []
        for ref in refs:
            if isinstance(outcome := self._found[id(ref)], RequestError):
                raise copy.copy(outcome)
            found.append(outcome)
        files = _sized(found, context, self._loader.vision.token_side)
        items = [
            dataclasses.replace(ref, kind=item.kind) for ref, file in zip(refs, files, strict=True) for item in file
        ]
        self._loader.check_counts(items, "messages")
        return files, self._fetch_s, size

    async def _read(self, ref: MediaRef) -> None:
        with reporting_reads(partial(self._total.spend, param=ref.param)):
            reader = self._reader.for_one(ref)
            try:
                self._found[id(ref)] = await reader.media(ref)
            except RequestError as error:
                self._found[id(ref)] = copy.copy(error)  # without the traceback, which would hold the file
        self._sizes[id(ref)], self._fetch_s = reader.budget.spent, max(self._fetch_s, reader.fetch_s)


def _with_pooling_recipe(image: MediaOptions, video: MediaOptions) -> tuple[MediaOptions, MediaOptions]:
    """Qwen's scripts for embeddings and reranking size each frame as an image, with bounds of their own."""
    return dataclasses.replace(image, min_pixels=min(pooling.MIN_IMAGE_PIXELS, image.cap)), dataclasses.replace(
        video,
        min_pixels=min(pooling.MIN_FRAME_PIXELS, video.cap),
        max_frame_pixels=pooling.MAX_FRAME_PIXELS,
        fps=pooling.VIDEO_FPS,
        max_frames=pooling.MAX_FRAMES,
        rounds_frames_down=True,
    )


def _sized(found: Sequence[list[Media] | UnsizedVideo], context: int, token_side: int) -> list[list[Media]]:
    """Gives each video its share of the context."""
    video_tokens = int(context * _VIDEO_SHARE / max(sum(map(callable, found)), 1))
    return [[each(video_tokens * token_side**2)] if callable(each) else each for each in found]
