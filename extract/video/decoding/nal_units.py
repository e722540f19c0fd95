"""What the headers of an H.264 or HEVC packet say about its picture, without decoding it."""

from typing import NamedTuple

from av.video.stream import VideoStream


class Syntax(NamedTuple):
    """The numbers that a standard gives to the kinds of unit in a packet."""

    slices: range
    entries: tuple[int, ...]
    parameter_sets: frozenset[int]


H264 = Syntax(slices=range(1, 6), entries=(5,), parameter_sets=frozenset({7, 8}))
HEVC = Syntax(slices=range(32), entries=(19, 20, 21), parameter_sets=frozenset({32, 33, 34}))
B_SLICE_STARTS = frozenset(
    byte for byte in range(256) if f"{byte:08b}".startswith(("1010", "100111"))
)
"""An H.264 picture's first slice begins with the Golomb codes of 0 and its type: 1 or 6 for B."""


class PacketFacts(NamedTuple):
    """What a packet's headers say of its picture. All are false if it cannot be parsed."""

    is_entry: bool = False
    """An IDR picture, or HEVC's CRA: nothing shown from here on refers to an earlier packet."""
    is_disposable: bool = False
    """No other picture refers to this picture."""
    is_b_frame: bool = False
    """Known only for H.264."""


class UnitParser:
    """Reads the packets of one stream, in order. Their units must be framed by their lengths."""

    def __init__(self, syntax: Syntax, header: bytes) -> None:
        self.syntax, self._header = syntax, header
        self.parameters_changed = False
        """Whether a packet has brought a size or other settings that the file's header lacks."""

    def parse(self, packet: memoryview) -> PacketFacts:
        """The facts of the stream's next packet."""
        at, carried = 0, set()
        while at + 5 < len(packet):
            start = at + 4
            at = start + int.from_bytes(packet[at:start])
            if at > len(packet):
                break
            kind = packet[start] & 31 if self.syntax is H264 else packet[start] >> 1 & 63
            if kind in self.syntax.parameter_sets:
                carried.add(kind)
                self.parameters_changed |= bytes(packet[start:at]).rstrip(b"\0") not in self._header
            elif kind in self.syntax.slices:
                has_settings = not self.parameters_changed or carried == self.syntax.parameter_sets
                is_entry = kind in self.syntax.entries and has_settings
                if self.syntax is HEVC:
                    return PacketFacts(is_entry)
                is_reference = packet[start] >> 5 != 0
                is_disposable = kind == 1 and not is_reference and not carried
                return PacketFacts(is_entry, is_disposable, packet[start + 1] in B_SLICE_STARTS)
        return PacketFacts()


def unit_parser(stream: VideoStream) -> UnitParser | None:
    """A parser for H.264 or HEVC whose units each follow four bytes of length, as in MP4."""
    header = stream.codec_context.extradata or b""
    match stream.codec_context.name:
        case "h264":
            syntax, length_field = H264, 4
        case "hevc":
            syntax, length_field = HEVC, 21
        case _:
            return None
    is_framed = len(header) > length_field and header[0] == 1
    has_four_byte_lengths = is_framed and header[length_field] & 3 == 3
    return UnitParser(syntax, header) if has_four_byte_lengths else None
