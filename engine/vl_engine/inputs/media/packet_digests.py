"""Hashes a video file's frames without decoding them, so that a file which has grown keeps the digests of its old ones.

A frame's digest covers all that a decoder has been given when it puts the frame out.
"""

import hashlib
import struct
from collections.abc import Iterable

import av
from av.video.stream import VideoStream


class PacketDigests:
    def __init__(self, stream: VideoStream, first_frame: av.VideoFrame, reorder_depth: int) -> None:
        """`reorder_depth` is how many packets the decoder may take in before it puts out an earlier frame."""
        codec, format = stream.codec_context, stream.container.format.name
        stated = codec.name, codec.codec_tag, codec.extradata, codec.width, codec.height, codec.bits_per_coded_sample
        colours = codec.pix_fmt, codec.color_range, codec.colorspace, codec.color_primaries, codec.color_trc
        decoded = first_frame.format.name, first_frame.width, first_frame.height, first_frame.pts
        self._running = hashlib.sha256(repr((format, stated, colours, decoded)).encode())
        self._first_shown = first_frame.pts or 0  # this frame stands in for earlier ones that cannot be decoded
        self._delay = max(reorder_depth, 1)  # an interlaced frame's second field may be in the next packet
        self._is_stamped = format != "avi" and first_frame.pts is not None  # or a frame's packet cannot be told
        self._packets: list[tuple[int, bytes]] = []  # each one's timestamp, and the hash up to and with it

    def add(self, packet: av.Packet) -> None:
        """Takes the stream's packets in order."""
        if packet.pts is None or not self._is_stamped:
            self._is_stamped = False
            return
        side_data = repr([(each.data_type, bytes(each)) for each in packet.iter_sidedata()]).encode()
        flags = packet.is_keyframe, packet.is_discard
        self._running.update(struct.pack("<3q2?", packet.size, len(side_data), packet.pts, *flags) + side_data)
        self._running.update(packet)
        self._packets.append((packet.pts, self._running.digest()))

    def of_frames(self, frames: Iterable[tuple[int, int]]) -> tuple[bytes, ...]:
        """A digest for each of `VideoSampling.frames`, or for none. It covers the choice of the earlier frames too."""
        if not self._is_stamped:
            return ()
        by_time = sorted((timestamp, number) for number, (timestamp, _) in enumerate(self._packets))
        digests, chain, last_packet, passed = [], hashlib.sha256(), 0, 0
        for timestamp, key_packet in frames:
            while passed < len(by_time) and by_time[passed][0] <= max(timestamp, self._first_shown):
                last_packet, passed = max(last_packet, by_time[passed][1]), passed + 1
            _, digest = self._packets[min(last_packet + self._delay, len(self._packets) - 1)]
            chain.update(struct.pack("<2q", timestamp, key_packet) + digest)
            digests.append(chain.digest())
        return tuple(digests)
