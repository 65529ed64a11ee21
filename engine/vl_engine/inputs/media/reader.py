"""Fetches, opens and hashes the media of one prompt, off the event loop."""

import asyncio
import copy
import dataclasses
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from PIL.TiffImagePlugin import TiffImageFile

from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import PromptTooLargeError, RequestError
from vl_engine.inputs.media import sources, tiff
from vl_engine.inputs.media.budget import ByteBudget
from vl_engine.inputs.media.document_cache import DocumentCache
from vl_engine.inputs.media.documents import (
    HEAD_BYTES,
    Document,
    DocumentPage,
    RenderedPage,
    chosen_pages,
    file_kind,
    not_a_document,
)
from vl_engine.inputs.media.image import (
    AnimationFrame,
    ImageFile,
    Picture,
    ResizedImage,
    read_picture,
    with_content,
)
from vl_engine.inputs.media.options import Colour, Size
from vl_engine.inputs.media.reference import MediaRef
from vl_engine.inputs.media.spilled import SpilledFile, SpilledSource
from vl_engine.inputs.media.stored import StoredFile
from vl_engine.inputs.media.timeline import VideoSampling
from vl_engine.inputs.media.video import FrameList, SampledVideo, VideoSampler, file_digest, sample_listed
from vl_engine.models import pooling
from vl_engine.models.config import VisionConfig
from vl_engine.models.qwen.resize import smart_resize
from vl_engine.protocol.request import Media, PixelSource, Resize

T = TypeVar("T")
UnsizedVideo = Callable[[int], Media]  # takes its share of pixels, which depends on how many videos the prompt has

_DOWNLOADS_AT_ONCE = 16  # for one prompt
_THREADS_AT_ONCE = 2  # for one prompt, so that one with many files leaves threads to the others

# A long video takes a second to unpack and hash, and must not keep the threads that every other prompt needs.
_video_readers = ThreadPoolExecutor(2, "vl-video")
_LONG_VIDEO_BYTES = 16 * 2**20
_spilled_reader = ThreadPoolExecutor(1, "vl-spilled")  # so only one large download is in memory at a time
_document_readers = ThreadPoolExecutor(6, "vl-document")  # likewise, and each may wait for a process of its own


@dataclass(frozen=True)
class ReadContext:
    """What the readers of all prompts share."""

    settings: InputSettings
    trusted: bool  # any file and address may be read
    folder: Path | None  # allowed_local_media_path
    limits: Mapping[str, int]  # of a prompt's images and videos
    takes_video: bool
    vision: VisionConfig
    videos: VideoSampler
    documents: DocumentCache


class PromptMediaReader:
    """Reads one prompt's media, under one deadline and one budget of bytes."""

    def __init__(self, context: ReadContext, salt: bytes, counts: Mapping[Any, int]) -> None:
        self.fetch_s = 0.0
        self._context, self._settings, self._salt = context, context.settings, salt
        self.budget = ByteBudget(context.settings.max_media_bytes)
        self._downloads = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
        self._threads = asyncio.Semaphore(_THREADS_AT_ONCE)
        self._start = time.monotonic()
        self._images, self._videos = counts["image"], counts["video"]  # a file is one image until it has been opened
        # So that a file which several parts name is fetched and counted once.
        self._fetching: defaultdict[str | int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._fetched: dict[str | int, bytes] = {}  # by URL, or by the id of bytes that were given
        self._counted: set[StoredFile] = set()

    def for_one(self, ref: MediaRef) -> Self:
        """A reader that counts one file's bytes and pages apart, within this one's deadline, downloads and threads."""
        reader = copy.copy(self)
        reader.budget = ByteBudget(self._settings.max_media_bytes)
        reader._images, reader._videos = int(ref.kind == "image"), int(ref.kind == "video")
        return reader

    async def media(self, ref: MediaRef) -> list[Media] | UnsizedVideo:
        background = ref.options.background
        if ref.is_frame_list:
            given = await asyncio.to_thread(sources.frames_of, ref.source)
            listed, times, rate = sample_listed(list(enumerate(given)), ref.options, ref.param)
            frames = await gather_or_cancel(
                self._picture(frame, f"{ref.param}[{i}]", background) for i, frame in listed
            )
            return partial(self._frame_list, ref, frames, times, rate)
        if ref.kind == "video":
            return await self._video(ref, await self._download_if_url(ref.source, ref.param))
        source = ref.source
        if isinstance(source, RenderedPage):
            return [self._rendered_page(ref, source)]
        if isinstance(source, Document):
            if not isinstance(source.file, bytes):
                return await self._pages(ref, source)
            source = source.file
        source = await self._download_once(source, ref)
        async with self._threads:
            if isinstance(source, SpilledFile):
                found = await asyncio.get_running_loop().run_in_executor(_spilled_reader, self._spilled, ref, source)
            else:
                found = await asyncio.to_thread(self._image_or_document, ref, source)
        if isinstance(found, Media):
            return [found]
        if isinstance(found, ImageFile):
            return self._chosen_frames(ref, found) if ref.options.pages else await self._animation(ref, found)
        in_memory = not self._context.trusted  # the engine may be on another machine
        if in_memory and isinstance(found, StoredFile) and found not in self._counted:
            self._counted.add(found)
            self.budget.spend(found.size, ref.param)
        document = await self._in_document_thread(self._context.documents.open, found, in_memory, self._salt, ref.param)
        pages = await self._pages(ref, document)
        if document.kind == "tiff" and document.page_count == 1 and not ref.is_file_part and not ref.options.pages:
            return [dataclasses.replace(pages[0], page=None, page_count=None)]  # an ordinary image
        return pages

    def _image_or_document(self, ref: MediaRef, source: Any) -> Media | ImageFile | bytes | StoredFile:
        """A still image is read at once. An animation is only opened, and a file that has pages is only found."""
        options, page, page_count = ref.options, 1, 1
        if sources.is_decoded(source):
            content = source
            if isinstance(source, TiffImageFile) and source.is_animated:
                if options.pages or ref.is_file_part:
                    message = f"For its pages, {ref.param} must be a path or bytes, not a PIL image."
                    raise RequestError(message, ref.param)
                page, page_count = tiff.current_page(source, self._settings.max_document_pages)
        else:
            content = self._locate(source, ref.param)
            kind = file_kind(sources.head(content, HEAD_BYTES))
            is_image = kind == "tiff" and not ref.is_file_part and not options.pages
            if is_image and isinstance(content, Path) and not tiff.has_several_pages(content):
                content = sources.read_file(content, self.budget, ref.param)  # its caller may reuse the path at once
            if kind in ("pdf", "tiff"):
                return content if isinstance(content, bytes) else StoredFile.at(content)
            if ref.is_file_part and not kind:
                raise not_a_document(ref.param)
            if isinstance(content, Path):
                content = sources.read_file(content, self.budget, ref.param)
        picture, digest = self._read_picture(content, ref.param, options.background)
        if isinstance(picture, ImageFile) and picture.frames > 1:
            return picture
        chosen_pages(options.pages, 1, ref.param)
        resize = options.image_resize(picture.size)
        media = self._make_media(ref, digest, picture.size, resize, ResizedImage(picture, resize))
        return dataclasses.replace(media, page=page, page_count=page_count) if page_count > 1 else media

    def _spilled(self, ref: MediaRef, file: SpilledFile) -> Media | ImageFile | bytes | StoredFile:
        """`_image_or_document`, after which a still image is on disk again."""
        found = self._image_or_document(ref, content := file.read())
        if not isinstance(found, Media):
            return found
        image = found.source
        assert isinstance(image, ResizedImage) and isinstance(image.picture, ImageFile)
        if image.picture.data is not content:  # it has been repaired
            file = SpilledFile(image.picture.data)
        return dataclasses.replace(found, source=SpilledSource(file, partial(with_content, with_content(image, b""))))

    async def _animation(self, ref: MediaRef, file: ImageFile) -> UnsizedVideo:
        self._images, self._videos, limit = self._images - 1, self._videos + 1, self._context.limits["video"]
        if ref.options.as_video and self._videos <= limit:
            return await self._video(MediaRef("video", None, ref.options.as_video, ref.param), file.data)
        if not limit:
            reason = "video is off on this server" if self._context.takes_video else "this model takes no video"
        elif ref.options.as_video:
            reason = f"a prompt may have at most {limit} video(s) (limit_mm_per_prompt)"
        else:
            reason = "so belongs under video, with a video's placeholder"
        raise (PromptTooLargeError if limit and ref.options.as_video else RequestError)(
            f"{ref.param} is an animation of {file.frames} frames, and {reason}. "
            'To send frames of it as images, choose them with pages, such as "pages": 1.',
            ref.param,
        )

    def _chosen_frames(self, ref: MediaRef, file: ImageFile) -> list[Media]:
        resize, frames = ref.options.image_resize(file.size), []
        for number in self._count_pages(ref, file.frames):
            frame = AnimationFrame(file, number, self._settings.page_timeout_s)
            media = self._make_media(ref, frame.digest(), file.size, resize, ResizedImage(frame, resize))
            frames.append(dataclasses.replace(media, page=number, page_count=file.frames, decoded_frames=number))
        return frames

    def _count_pages(self, ref: MediaRef, page_count: int) -> list[int]:
        """The numbers of the chosen pages, which are added to the prompt's images."""
        runs, limit = chosen_pages(ref.options.pages, page_count, ref.param), self._context.limits["image"]
        self._images += (count := sum(map(len, runs))) - 1
        if self._images > limit:
            raise PromptTooLargeError(
                f"At most {limit} image(s) may be given in one prompt, counting all turns (limit_mm_per_prompt). Each "
                f"page is one, and {ref.param} gives {count} of them. Choose fewer with pages.",
                ref.param,
            )
        return [number for run in runs for number in run]

    async def _pages(self, ref: MediaRef, document: Document) -> list[Media]:
        options, numbers = ref.options, self._count_pages(ref, document.page_count)
        originals = await self._in_document_thread(document.page_sizes, numbers, options.dpi, ref.param)
        texts = await self._in_document_thread(document.text_layers, numbers)
        key = document.travel_key(options.background, self._salt)
        pages = []
        for number, original, text in zip(numbers, originals, texts, strict=True):
            resize, digest = document.page_resize(original, options), document.page_digest(number, options.background)
            source = DocumentPage(document, number, resize, options.background, ref.param)
            media = self._make_media(ref, digest, original, resize, source)
            pages.append(
                dataclasses.replace(
                    media, page=number, page_count=document.page_count, document_key=key, text_layer=text
                )
            )
        return pages

    def _rendered_page(self, ref: MediaRef, page: RenderedPage) -> Media:
        (width, height), vision = page.resize.size, self._context.vision
        side = vision.tile_size or vision.token_side
        if width % side or height % side or page.resize.tile != vision.tile_size:
            raise RequestError(f"{ref.param} was rendered for another model.", ref.param)
        media = self._make_media(ref, b"rendered" + page.digest, page.original_size, page.resize, page)
        return dataclasses.replace(media, page=page.page, page_count=page.page_count, text_layer=page.text_layer)

    async def _in_document_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        async with self._threads:
            return await asyncio.get_running_loop().run_in_executor(_document_readers, function, *arguments)

    def _read_picture(self, content: Any, param: str, background: Colour) -> tuple[Picture, bytes]:
        if hasattr(content, "ndim"):
            content = sources.image_from_array(content, param)
        picture = read_picture(content, self._settings, param, background)
        return picture, picture.digest()

    async def _picture(self, source: Any, param: str, background: Colour) -> tuple[Picture, bytes]:
        def read() -> tuple[Picture, bytes]:
            found = source if sources.is_decoded(source) else self._locate(source, param)
            content = sources.read_file(found, self.budget, param) if isinstance(found, Path) else found
            picture, digest = self._read_picture(content, param, background)
            if isinstance(picture, ImageFile) and (picture.frames > 1 or tiff.has_several_pages(picture.data)):
                raise RequestError(f"{param} holds several pictures, and a frame must be one.", param)
            return picture, digest

        source = await self._download_if_url(source, param)
        async with self._threads:
            return await asyncio.to_thread(read)

    def _frame_list(
        self, ref: MediaRef, frames: list[tuple[Picture, bytes]], times: list[float], rate: float, share: int
    ) -> Media:
        missing = -len(frames) % ref.options.temporal_patch_size
        filler_time = len(frames) / rate if ref.options.as_qwen_vl_utils else times[-1]
        frames, times = frames + frames[-1:] * missing, times + [filler_time] * missing
        pictures = tuple(picture for picture, _ in frames)
        original, pairs = pictures[0].size, len(pictures) // ref.options.temporal_patch_size
        if any(picture.size != original for picture in pictures):
            raise RequestError(f"The frames of {ref.param} must all have one size.", ref.param)
        if len(pictures) * original[0] * original[1] > self._settings.max_video_pixels:
            raise RequestError(
                f"{ref.param} has over {self._settings.max_video_pixels} pixels in all its frames (max_video_pixels).",
                ref.param,
            )
        is_rounded = ref.options.as_qwen_vl_utils and not ref.options.resized_width
        via = smart_resize(original, **pooling.LISTED_ROUNDING) if is_rounded else None
        size = ref.options.frame_size(via or original, pairs, share)
        digests = [hashlib.sha256(digest).digest() for _, digest in frames]
        media = self._make_media(
            ref, b"list" + b"".join(digests), original, Resize(size, via=via), FrameList(pictures, size, via), pairs
        )
        return dataclasses.replace(
            media,
            seconds_per_grid=ref.options.temporal_patch_size / rate,
            decoded_frames=len(pictures),
            frame_times=tuple(times),
            piece_keys=self._piece_keys(digests, pairs, "list", size, via),
        )

    async def _video(self, ref: MediaRef, source: Any) -> UnsizedVideo:
        """`source` has been downloaded."""

        def read() -> tuple[bytes | Path, bytes]:
            if isinstance(source, SpilledFile):
                return source.path, file_digest(source.path)
            content = self._locate(source, ref.param)
            if isinstance(content, Path) and not self._context.trusted:  # the engine may be on another machine
                content = sources.read_file(content, self.budget, ref.param)
            return content, file_digest(content)

        is_short = _is_content(source) and len(source) < _LONG_VIDEO_BYTES
        async with self._threads:
            content, digest = await asyncio.get_running_loop().run_in_executor(
                None if is_short else _video_readers, read
            )
            sampling = await self._context.videos.sample(content, digest + self._salt, ref.options, ref.param)
        return partial(self._video_file, ref, source if isinstance(source, SpilledFile) else content, digest, sampling)

    def _video_file(
        self, ref: MediaRef, content: bytes | Path | SpilledFile, digest: bytes, sampling: VideoSampling, share: int
    ) -> Media:
        options, pairs = ref.options, len(sampling.frames) // ref.options.temporal_patch_size
        size = options.frame_size(sampling.size, pairs, share)
        digest += repr((sampling.frames, options.background)).encode()
        piece_keys = self._piece_keys(sampling.digests, pairs, "file", size, sampling.orientation, options.background)
        sampling = dataclasses.replace(sampling, digests=())  # they need not travel with the file
        sampled = partial(SampledVideo, sampling=sampling, size=size, param=ref.param, background=options.background)
        video = SpilledSource(content, sampled) if isinstance(content, SpilledFile) else sampled(content)
        media = self._make_media(ref, b"file" + digest, sampling.size, Resize(size), video, pairs)
        return dataclasses.replace(
            media,
            seconds_per_grid=sampling.seconds / pairs,
            decoded_frames=sampling.decoded_frames,
            frame_times=sampling.times,
            piece_keys=piece_keys,
        )

    def _piece_keys(self, frame_digests: Sequence[bytes], pairs: int, *options: object) -> tuple[bytes, ...]:
        """`options` are all else that changes the frames' pixels."""
        start, depth = repr((options, self._salt)).encode(), len(frame_digests) // pairs
        pieces = (frame_digests[pair * depth : (pair + 1) * depth] for pair in range(pairs if depth else 0))
        return tuple(hashlib.sha256(start + b"".join(piece)).digest() for piece in pieces)

    def _make_media(
        self, ref: MediaRef, digest: bytes, original: Size, resize: Resize, source: PixelSource, pairs: int = 0
    ) -> Media:
        vision = self._context.vision
        grid = vision.grid(pairs or resize.frames, resize.size)
        key = hashlib.sha256(repr((ref.kind, grid, resize, self._salt)).encode() + digest).digest()
        weight = vision.patch_weight(grid)
        return Media(key, ref.kind, grid, original, source, patch_weight=weight, resize=resize, salt=self._salt)

    async def _download_once(self, source: Any, ref: MediaRef) -> Any:
        """`_download_if_url`, which is not repeated for parts that each choose pages of one file."""
        if not ref.options.pages or not (isinstance(source, bytes) or _is_url(source)):
            return await self._download_if_url(source, ref.param)
        name = id(source) if isinstance(source, bytes) else source
        async with self._fetching[name]:
            if name not in self._fetched:
                found = await self._download_if_url(source, ref.param)
                self._fetched[name] = await asyncio.to_thread(found.read) if isinstance(found, SpilledFile) else found
        return self._fetched[name]

    async def _download_if_url(self, source: Any, param: str) -> Any:
        """The bytes of an http(s) URL, or the `SpilledFile` of a large one. Any other source is left as it is."""
        if isinstance(source, bytes):
            self.budget.spend(len(source), param)
        if not _is_url(source):
            return source
        from vl_engine.inputs.media.download import download

        private = self._context.trusted or self._settings.allow_private_media_urls
        limit = self._settings.media_fetch_timeout_s
        try:
            async with asyncio.timeout(self._start + limit - time.monotonic()), self._downloads:
                content = await download(source.strip(), self._settings, self.budget, param, private)
        except TimeoutError:
            raise RequestError(
                f"{param} was not fetched in {limit:g} seconds (media_fetch_timeout_s).", param
            ) from None
        self.fetch_s = time.monotonic() - self._start
        return content

    def _locate(self, source: Any, param: str) -> bytes | Path:
        if isinstance(source, bytes):
            return source
        if isinstance(source, SpilledFile):
            return source.read()
        if isinstance(source, str | os.PathLike):
            location = os.fspath(source)
            scheme = sources.scheme_of(location)
            if scheme == "data":
                return sources.decode_data_url(location, self.budget, param)
            if scheme in ("file", "") and (self._context.trusted or self._context.folder):
                return sources.local_file(location, self._context.folder, param)
        raise RequestError(
            f"{param} must be an http(s) URL or a data URL (data:image/jpeg;base64,...). "
            "A local file needs allowed_local_media_path.",
            param,
        )


def _is_url(source: Any) -> bool:
    return isinstance(source, str) and sources.scheme_of(source) in ("http", "https")


def _is_content(source: Any) -> bool:
    """Whether the source holds its file, and does not name it."""
    return isinstance(source, bytes) or (isinstance(source, str) and sources.scheme_of(source) == "data")


async def gather_or_cancel(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs them together. The first to fail cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
