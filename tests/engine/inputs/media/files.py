"""Generates the image and video files of the tests."""

import io
import os
import struct
import zlib
from fractions import Fraction

import numpy as np
from PIL import Image

QUADRANTS = np.array([[(220, 30, 30), (30, 200, 30)], [(30, 30, 220), (230, 230, 40)]], np.uint8)


def quadrants(width=112, height=56):
    """No two of its eight orientations look alike."""
    return Image.fromarray(QUADRANTS).resize((width, height), Image.Resampling.NEAREST)


def quadrant_colours(frame):
    """The colour at the centre of each quadrant of a [3, height, width] tensor."""
    _, height, width = frame.shape
    return frame[:, height // 4 :: height // 2, width // 4 :: width // 2].permute(1, 2, 0).numpy().astype(int)


def saved(image, format="PNG", **options):
    if format == "HEIF":
        import pillow_heif

        pillow_heif.register_heif_opener()
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png(width, height, rows=b"", depth=8, colour_type=2, **chunks):
    """Written chunk by chunk, for what Pillow cannot write: 16-bit colour, or a size with no pixels behind it."""
    header = struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    framed = ((name.encode() + body, len(body)) for name, body in chunks.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        size.to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk, size in framed
    )


def numbered_frames(count, width=64, height=32):
    """Each frame shows its number, as eight black or white bars."""
    bits = np.unpackbits(np.arange(count).astype(np.uint8)[:, None], axis=1) * np.uint8(255)
    return [np.tile(row.repeat(width // 8)[None, :, None], (height, 1, 3)) for row in bits]


def frame_numbers(video):
    width = video.shape[-1]
    bits = video[:, 0, video.shape[2] // 2, [width * (2 * i + 1) // 16 for i in range(8)]] > 127
    return np.packbits(bits.numpy(), axis=1)[:, 0].tolist()


def encoded(frames, format="mp4", codec="libx264", rate=30, times=None, turn=None, audio_s=0, mux=None, **options):
    """`times` are the frames' own, in seconds, for a variable rate. `turn` is degrees anticlockwise and a flip."""
    import av

    file = io.BytesIO()
    file.name = "clip"
    with av.open(file, "w", format, options=mux or {}) as container:
        stream = container.add_stream(codec, rate, options)
        stream.pix_fmt = {"libx264rgb": "rgb24", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        stream.codec_context.thread_count = 1
        sound = container.add_stream("aac", 8000, layout="mono") if audio_s else None
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        if times:
            stream.codec_context.time_base = Fraction(1, 600)
        for index, pixels in enumerate(frames):
            if not index:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = round(times[index] * 600) if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_s), np.float32), "fltp", "mono")
            silence.rate, silence.pts = 8000, 0
            container.mux(sound.encode(silence) + sound.encode())
    # As root, SVT-AV1 gives its caller real-time priority, and later tests would starve their own servers.
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return file.getvalue()


def video_with_a_latin_1_tag(frames):
    """Older cameras and editors write tags that are not UTF-8."""
    video = encoded(frames, "matroska", rate=2)
    assert b"Lavf" in video
    return video.replace(b"Lavf", b"Lav\xe9")


def gif(frames, milliseconds):
    first, *rest = map(Image.fromarray, frames)
    return saved(first, "GIF", save_all=True, append_images=rest, duration=milliseconds)
