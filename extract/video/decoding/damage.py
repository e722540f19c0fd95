"""Which frames of a plain decode are spoilt by a bad packet."""

from collections import deque

from av.video.frame import PictureType

from tapjepa.extract.video.decoding.decoder import Decoded

LONGEST_REORDERING = 16
"""The most frames by which the orders of decoding and of display differ."""


class Damage:
    """The faults of a decode. Each spoils the frames from its packet to the next keyframe."""

    def __init__(self) -> None:
        self.faults = 0
        self._unhealed: list[int] = []
        self._contained: deque[int] = deque(maxlen=2 * LONGEST_REORDERING)
        self._keyframes: deque[int] = deque(maxlen=2 * LONGEST_REORDERING)
        self._awaited: deque[int] = deque()
        self._last_keyframe = 0
        self._losses_until = -1

    @property
    def is_unhealed(self) -> bool:
        """Whether a fault still waits for a keyframe."""
        return bool(self._unhealed)

    def contain(self, packet: int) -> None:
        """Note that no other frame depends on this packet, so a fault in it spoils only its own."""
        self._contained.append(packet)

    def add_keyframe(self, packet: int, must_give_frame: bool) -> None:
        """Record a packet that the container flags as a keyframe. Decoders miss some of these."""
        self._keyframes.append(packet)
        if must_give_frame:
            self._awaited.append(packet)

    def add_fault(self, packet: int) -> None:
        """Record a packet that could not be decoded."""
        # Packets that fail because an earlier one did are not counted again.
        self.faults += not self._unhealed
        self._losses_until = packet + LONGEST_REORDERING
        if packet not in self._contained:
            self._unhealed.append(packet)

    def may_explain_gap(self, beside: Decoded) -> bool:
        """Whether damage may have cost frames next to this frame."""
        return self.is_unhealed or beside.packet <= self._losses_until

    def spares(self, decoded: Decoded) -> bool:
        """Whether a frame is intact. Call this once for each frame, in the order of display."""
        frame, packet, _ = decoded
        while self._awaited and self._awaited[0] <= packet and frame.pict_type != PictureType.B:
            if (keyframe := self._awaited.popleft()) != packet:
                self.add_fault(keyframe)
        if frame.key_frame or packet in self._keyframes:
            # With intra refresh a "keyframe" only begins the healing, and the next keyframe ends
            # it.
            healed_before = packet if frame.pict_type == PictureType.I else self._last_keyframe
            self._unhealed = [fault for fault in self._unhealed if fault >= healed_before]
            self._last_keyframe = packet
        if frame.is_corrupt:
            self.add_fault(packet)
        return not frame.is_corrupt and all(fault > packet for fault in self._unhealed)
