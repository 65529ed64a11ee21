"""Reads video files with PyAV: the index of their packets, and the frames that were sampled from it."""

import dataclasses
import io
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NoReturn

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation
from av.video.stream import VideoStream
from PIL import Image

from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import RequestError
from vl_engine.inputs.media.colour import ColourCode, needs_conversion
from vl_engine.inputs.media.image import damaged
from vl_engine.inputs.media.options import Colour, MediaOptions, Size
from vl_engine.inputs.media.packet_digests import PacketDigests
from vl_engine.inputs.media.pixels import FrameFlattener, check_shape, check_size, upright_size, with_square_pixels
from vl_engine.inputs.media.repair import ends_after_a_frame
from vl_engine.inputs.media.timeline import LONGEST_LAST_FRAME_S, Timeline, VideoSampling, too_long, too_many_pixels

# Playlists and lists of files (HLS, DASH, concat) are demuxers too. None of them is here, and no protocol is allowed.
_OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,gif,avi",
    "protocol_whitelist": "none",
    "codec_whitelist": "none",  # opening a file would otherwise decode frames of each of its streams
}
# Tags need not be UTF-8. PyAV 19 accepts them by itself, and has no such argument.
_OPEN_ARGUMENTS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_CODECS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mjpeg", "prores", "gif")
_ACCURATE = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_MAX_MIDSTREAM_PIXELS = 3840 * 2160
_PADDING_PIXELS = 2**20  # a decoder counts a frame as rounded up to whole blocks
_PACKETS_PER_SECOND = 1000  # of all streams; with max_video_seconds, it bounds an index whose clock stands still

# By the signs of a, b, c and d in the display matrix.
_MATRIX_ORIENTATIONS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


def sample_video(content: bytes | Path, options: MediaOptions, settings: InputSettings, param: str) -> VideoSampling:
    """Checks a video against the limits. It decodes one frame, since only a frame tells its rotation."""
    with _opened(content, settings.max_image_pixels, param) as (container, stream):
        if stream.width and stream.height:
            check_size((stream.width, stream.height), settings, param)
        first = next(container.decode(stream), None)
        if first is None:
            raise damaged(param)
        size, orientation = (first.width, first.height), _orientation(first)
        # The container's ratio overrules that of the frames, as in players.
        pixel_aspect = float(stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1)
        reorder_depth = stream.codec_context.reorder_depth
    check_size(size, settings, param)
    with _opened(content, settings.max_image_pixels, param) as (container, stream):
        digests = PacketDigests(stream, first, reorder_depth)
        timeline = _read_index(container, stream, size, digests, settings, param)
    shown = upright_size(with_square_pixels(size, pixel_aspect), orientation)
    check_shape(shown, settings, param)
    sampling = timeline.sampling(shown, orientation, options, settings.max_video_frames, param)
    return dataclasses.replace(sampling, digests=digests.of_frames(sampling.frames), is_opaque=not _has_alpha(first))


def decode_frames(
    content: bytes | Path, sampling: VideoSampling, background: Colour, param: str
) -> Iterator[np.ndarray | None]:
    """The sampled frames, upright, one at a time. Packets that none of them depends on are passed over.

    It also yields None after each packet, so that its caller can stop it at any time.
    """
    flatten = FrameFlattener(sampling.orientation, background)
    # A stream may change its size midway, as a recorded call does, but not without bound.
    max_pixels = max(sampling.size[0] * sampling.size[1], _MAX_MIDSTREAM_PIXELS)
    wanted = deque(sampling.frames)
    for skips in (True, False):  # a key frame may give no picture at once, as with intra refresh
        with _opened(content, max_pixels, param) as (container, stream):
            for frame in _frames_on_screen(container, stream, wanted, skips, param):
                yield None if frame is None else _rgb(frame, flatten, sampling.orientation is None)
        if not wanted:
            return


def _frames_on_screen(
    container: InputContainer, stream: VideoStream, wanted: deque[tuple[int, int]], skips: bool, param: str
) -> Iterator[av.VideoFrame | None]:
    """Takes from `wanted` each frame that it yields, and stops early if it has skipped packets that the next one needs.

    Where the decoder drops a frame, the one before stays on screen. `PacketDigests` counts on it being no later one.
    """
    unstamped: deque[int] = deque()  # AVI keeps no time with a frame: each one shown takes the next packet's
    previous, has_skipped = None, False
    stream.thread_type = "AUTO"
    stream.codec_context.thread_count = 4  # each holds frames of its own
    for number, packet in enumerate(container.demux(stream)):
        if skips and number < wanted[0][1]:
            stream.codec_context.flush_buffers()
            unstamped.clear()
            previous, has_skipped = None, True
            continue
        unstamped.append(_timestamp(packet))
        for frame in packet.decode():
            timestamp = unstamped.popleft() if unstamped else wanted[0][0]
            if frame.pts is not None and container.format.name != "avi":
                timestamp = frame.pts
            while timestamp >= wanted[0][0]:
                is_late = timestamp > wanted[0][0]
                if is_late and previous is None and has_skipped:
                    return
                yield previous if is_late and previous is not None else frame
                wanted.popleft()
                if not wanted:
                    return
            previous = frame
        yield None
    raise damaged(param)


def _read_index(
    container: InputContainer,
    stream: VideoStream,
    size: Size,
    digests: PacketDigests,
    settings: InputSettings,
    param: str,
) -> Timeline:
    tick = stream.time_base or Fraction(1)
    max_ticks = settings.max_video_seconds / float(tick)
    max_frames = settings.max_video_pixels // (size[0] * size[1])
    timestamps: list[int] = []
    key_frames: list[tuple[int, int]] = []
    packets, latest, held = 0, -(2**63), 0
    last: dict[int, av.Packet] = {}  # of each stream
    for count, packet in enumerate(container.demux()):
        if count > settings.max_video_seconds * _PACKETS_PER_SECOND + 100:
            raise too_long(settings, param)
        if packet.size:
            last[packet.stream_index] = packet
        if packet.stream.index != stream.index or not packet.size:
            continue
        if packet.is_corrupt:
            raise damaged(param)
        timestamp = _timestamp(packet)
        digests.add(packet)
        if packet.is_keyframe and stream.codec_context.name != "gif":  # a GIF's frames all paint on one canvas
            key_frames.append((timestamp, packets))
        packets += 1
        if not packet.is_discard:  # an edit list hides what a phone has trimmed off
            timestamps.append(timestamp)
            # Durations are in decoding order, so the last packet's belongs to the last frame shown.
            latest, held = max(latest, timestamp), packet.duration or 0
            if latest - timestamps[0] > max_ticks:
                raise too_long(settings, param)
        if packets > max_frames:
            raise too_many_pixels(settings, param)
    ends = [(_timestamp(packet) + (packet.duration or 0)) * (packet.time_base or 0) for packet in last.values()]
    if not timestamps or _is_cut_short(container, stream, packets, float(max(ends))):
        raise damaged(param)
    if is_gif := container.format.name == "gif":
        held = min(held, int(LONGEST_LAST_FRAME_S / tick))
    if is_gif and not ends_after_a_frame(bytes(last[stream.index])):  # it states no length
        raise damaged(param)
    if latest + held - min(timestamps) > max_ticks:
        raise too_long(settings, param)
    timeline = Timeline.of(timestamps, latest + held, tick, stream.average_rate, key_frames)
    return dataclasses.replace(timeline, is_animation=is_gif)


def _is_cut_short(container: InputContainer, stream: VideoStream, packets: int, end_s: float) -> bool:
    """Whether the file ends well before its header says. An MP4 counts the frames that its edit list drops, too."""
    promised_s = (container.duration or 0) / av.time_base
    return packets != stream.frames and end_s < promised_s - max(0.25, 2 * promised_s / packets)


@contextmanager
def _opened(content: bytes | Path, max_pixels: int, param: str) -> Iterator[tuple[InputContainer, VideoStream]]:
    def refuse(*_: object) -> NoReturn:
        raise RequestError(f"{param} refers to another file. Send one that holds the video itself.", param)

    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        try:
            container = av.open(file, "r", options=dict(_OPEN_OPTIONS), io_open=refuse, **_OPEN_ARGUMENTS)
        except (av.FFmpegError, OSError, ValueError):
            raise RequestError(
                f"{param} is not a readable MP4, MOV, WebM, MKV or AVI video, or an animation.", param
            ) from None
        with container:
            stream = container.streams.best("video")
            if not isinstance(stream, VideoStream):
                raise RequestError(f"{param} has no video track.", param)
            if not stream.codec_context or stream.codec_context.name not in _CODECS:
                raise RequestError(f"{param} must be H.264, H.265, VP8, VP9, AV1, MPEG-4, MJPEG, ProRes or GIF.", param)
            stream.codec_context.options = {"max_pixels": str(min(max_pixels + _PADDING_PIXELS, 2**31 - 1))}
            try:
                yield container, stream
            except (av.FFmpegError, OSError):
                raise damaged(param) from None


def _timestamp(packet: av.Packet) -> int:
    by_order = packet.pts is None or packet.stream.container.format.name == "avi"
    return (packet.dts if by_order else packet.pts) or 0


def _orientation(frame: av.VideoFrame) -> Image.Transpose | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = np.sign(np.frombuffer(bytes(matrix), np.int32)[:5]).tolist()
    return _MATRIX_ORIENTATIONS.get((a, b, c, d))


def _has_alpha(frame: av.VideoFrame) -> bool:
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


def _rgb(frame: av.VideoFrame, flatten: FrameFlattener, is_upright: bool) -> np.ndarray:
    has_alpha, code = _has_alpha(frame), ColourCode(frame.color_primaries, frame.color_trc)
    # The quick conversion is up to two levels too dark, which the steep curves of HDR would multiply.
    method = _ACCURATE if needs_conversion(code) else None
    pixels = frame.to_ndarray(format="rgba" if has_alpha else "rgb24", interpolation=method)
    if is_upright and not has_alpha and not needs_conversion(code):
        return pixels
    image = Image.fromarray(pixels)
    image.info["colour_code"] = code
    return flatten(image)
