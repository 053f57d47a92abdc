"""Reads from a video's headers, without decoding it, where it can start and how it numbers its frames."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

START_CODE = b"\0\0\1"
_HEAD_BYTES, _SETTINGS_BYTES = 48, 1024
_HIGH_PROFILES = (100, 110, 122, 244, 44, 83, 86, 118, 128, 138, 139, 134, 135)


class DamagedError(Exception):
    """A header is cut short, or refers to settings that the stream has not given."""


@dataclass(frozen=True)
class Header:
    """Of a picture, or of a further slice of one."""

    is_first_slice: bool = True
    recovery: int | None = None
    """For a picture at which decoding can start: how many from here on are still incomplete. 0 for a key frame."""
    follows_loss: bool = False
    number: int | None = None
    modulus: int = 0
    """The picture's place in the order of display, which starts again at `modulus`."""


class _Bits:
    """Reads numbers, the highest bit first."""

    def __init__(self, content: bytes) -> None:
        self._value, self._left = int.from_bytes(content), 8 * len(content)

    def take(self, count: int) -> int:
        if count > self._left:
            raise DamagedError
        self._left -= count
        return self._value >> self._left & (1 << count) - 1

    def golomb(self) -> int:
        zeros = 0
        while not self.take(1):
            zeros += 1
        return (1 << zeros) - 1 + self.take(zeros)

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()


class HeaderReader(ABC):
    """For one stream, in order. `settings` are the units that a decoder needs before it can start."""

    def __init__(self) -> None:
        self.settings: dict[tuple[int, int], bytes] = {}

    @staticmethod
    @abstractmethod
    def heads(content: bytes) -> tuple[bytes, ...]:
        """The start of each unit in a message, which is all that `read` needs."""

    @abstractmethod
    def _unit(self, head: bytes) -> Header | None: ...

    def read(self, heads: Sequence[bytes]) -> list[Header]:
        """Nothing for a message without a picture."""
        if not heads:
            raise DamagedError
        try:
            return [header for head in heads if (header := self._unit(head))]
        except LookupError:
            raise DamagedError from None


def _nal_units(content: bytes) -> Iterator[tuple[int, int]]:
    start = content.find(START_CODE)
    while start >= 0:
        end = content.find(START_CODE, start + 3)
        if start + 3 < (stop := len(content) if end < 0 else end):
            yield start + 3, stop
        start = end


def _unescaped(unit: bytes) -> bytes:
    return unit.replace(b"\0\0\3", b"\0\0")


class H264(HeaderReader):
    """`frame_num` counts the pictures that others may refer to, so a gap in it is a loss that does harm."""

    def __init__(self) -> None:
        super().__init__()
        self._sequences: dict[int, tuple[int, int, int, bool]] = {}
        self._sequence_of: dict[int, int] = {}
        self._recovery: int | None = None
        self._current = self._referred = -1

    @staticmethod
    def heads(content: bytes) -> tuple[bytes, ...]:
        sizes = ((at, end, _HEAD_BYTES if content[at] & 31 < 6 else _SETTINGS_BYTES) for at, end in _nal_units(content))
        return tuple(content[at : min(end, at + size)] for at, end, size in sizes)

    def _unit(self, head: bytes) -> Header | None:
        kind, body = head[0] & 31, _unescaped(head[1:])
        if head[0] & 128:
            raise DamagedError
        if kind in (1, 5):
            return self._slice(_Bits(body), kind == 5, bool(head[0] >> 5))
        if kind == 6:
            self._read_recovery_point(body)
        elif kind == 7:
            self.settings[kind, self._read_sequence(_Bits(body))] = START_CODE + head
        elif kind == 8:
            number = (bits := _Bits(body)).golomb()
            self._sequence_of[number], self.settings[kind, number] = bits.golomb(), START_CODE + head
        return None

    def _read_recovery_point(self, body: bytes) -> None:
        while len(body) > 2 and 255 not in body[:2]:
            if body[0] == 6:
                self._recovery = _Bits(body[2:10]).golomb()
            body = body[2 + body[1] :]

    def _read_sequence(self, bits: _Bits) -> int:
        profile, _, number, plane_bits = bits.take(8), bits.take(16), bits.golomb(), 0
        if profile in _HIGH_PROFILES:
            has_full_colour = bits.golomb() == 3
            plane_bits = 2 * bits.take(has_full_colour)
            bits.skip_golombs(2)
            for matrix in range(8 + 4 * has_full_colour) if bits.take(2) & 1 else ():
                self._skip_matrix(bits, bits.take(1) * (16 if matrix < 6 else 64))
        number_bits, order_type = bits.golomb() + 4, bits.golomb()
        if order_type == 1:
            bits.take(1)
            bits.skip_golombs(2)
        bits.skip_golombs(bits.golomb() if order_type == 1 else order_type == 0)
        references, _ = bits.golomb(), bits.take(1)
        bits.skip_golombs(2)
        self._sequences[number] = plane_bits, number_bits, references, not bits.take(1)
        return number

    @staticmethod
    def _skip_matrix(bits: _Bits, size: int) -> None:
        scale = 8
        for _ in range(size):
            code = bits.golomb()
            if not (scale := (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256):
                return

    def _slice(self, bits: _Bits, is_key: bool, is_referred_to: bool) -> Header:
        is_first, is_intra = not bits.golomb(), bits.golomb() == 7
        plane_bits, number_bits, references, has_fields = self._sequences[self._sequence_of[bits.golomb()]]
        _, number = bits.take(plane_bits), bits.take(number_bits)
        if not is_first:
            return Header(False, follows_loss=number != self._current)
        is_next = number == (self._referred + 1) % (1 << number_bits) or (has_fields and number == self._referred)
        # With one reference, no later picture can reach back beyond an intra picture.
        recovery = 0 if is_key or (is_intra and is_referred_to and references < 2) else self._recovery
        self._current, self._referred, self._recovery = number, number if is_referred_to else number - 1, None
        return Header(True, recovery, not (is_key or is_next))


class H265(HeaderReader):
    """Pictures are numbered by their order count."""

    def __init__(self) -> None:
        super().__init__()
        self._sequences: dict[int, tuple[int, int]] = {}
        self._pictures: dict[int, tuple[int, int, int]] = {}

    @staticmethod
    def heads(content: bytes) -> tuple[bytes, ...]:
        sizes = (
            (at, end, _SETTINGS_BYTES if 64 <= content[at] < 70 else _HEAD_BYTES) for at, end in _nal_units(content)
        )
        return tuple(content[at : min(end, at + size)] for at, end, size in sizes)

    def _unit(self, head: bytes) -> Header | None:
        bits = _Bits(_unescaped(head))
        is_forbidden, kind, layer, temporal_id = (bits.take(count) for count in (1, 6, 6, 3))
        if is_forbidden or not temporal_id:
            raise DamagedError
        if layer:
            return None
        if kind < 32:
            return self._slice(bits, kind)
        if kind == 32:
            self.settings[kind, bits.take(4)] = START_CODE + head
        elif kind == 33:
            self.settings[kind, self._read_sequence(bits)] = START_CODE + head
        elif kind == 34:
            number, sequence, _ = bits.golomb(), bits.golomb(), bits.take(1)
            self._pictures[number], self.settings[kind, number] = (
                (sequence, bits.take(1), bits.take(3)),
                START_CODE + head,
            )
        return None

    def _read_sequence(self, bits: _Bits) -> int:
        _, sublayers, _ = bits.take(4), bits.take(3), bits.take(97)
        profile_bits = sum(88 * bits.take(1) + 8 * bits.take(1) for _ in range(sublayers))
        bits.take(profile_bits + (2 * (8 - sublayers) if sublayers else 0))
        number, plane_bits = bits.golomb(), 2 * bits.take(bits.golomb() == 3)
        bits.skip_golombs(2)
        bits.skip_golombs(4 * bits.take(1) + 2)
        self._sequences[number] = plane_bits, min(bits.golomb() + 4, 16)
        return number

    def _slice(self, bits: _Bits, kind: int) -> Header:
        if not bits.take(1):
            return Header(False)
        is_key = 16 <= kind < 24
        bits.take(is_key)
        sequence, output_bits, extra_bits = self._pictures[bits.golomb()]
        plane_bits, number_bits = self._sequences[sequence]
        bits.take(extra_bits)
        bits.golomb()
        bits.take(output_bits + plane_bits)
        number = 0 if kind in (19, 20) else bits.take(number_bits)
        return Header(True, 0 if is_key else None, False, number, 1 << number_bits)


class Vp9(HeaderReader):
    """Its frames have no numbers."""

    @staticmethod
    def heads(content: bytes) -> tuple[bytes, ...]:
        return (content[:1],)

    def _unit(self, head: bytes) -> Header:
        if (bits := _Bits(head)).take(2) != 2:
            raise DamagedError
        bits.take(bits.take(2) == 3)
        return Header(recovery=None if bits.take(2) else 0)


class Av1(HeaderReader):
    """Pictures are numbered by their order hints, where the encoder writes those."""

    def __init__(self) -> None:
        super().__init__()
        self._id_bits = self._hint_bits = 0
        self._screen_content = self._whole_motion = 0

    @staticmethod
    def heads(content: bytes) -> tuple[bytes, ...]:
        heads, at = [], 0
        while at < len(content):
            kind, at, size = content[at], at + 1 + bool(content[at] & 4), 0
            for place, byte in enumerate(content[at : at + 8] if kind & 2 else b""):
                size, at = size | (byte & 127) << 7 * place, at + 1
                if byte < 128:
                    break
            size = size if kind & 2 else max(0, len(content) - at)
            if kind & 128 or at + size > len(content):
                return ()
            heads += [bytes([kind >> 3]) + content[at : at + min(size, 127)]] if kind >> 3 in (1, 2, 3, 6) else []
            at += size
        return tuple(heads)

    def _unit(self, head: bytes) -> Header | None:
        if head[0] == 1:
            self._read_sequence(_Bits(head[1:]))
            self.settings[1, 0] = bytes([1 << 3 | 2, len(head) - 1]) + head[1:]
        return self._frame(_Bits(head[1:])) if head[0] > 2 else None

    def _read_sequence(self, bits: _Bits) -> None:
        self._hint_bits, is_reduced = 0, bits.take(5) & 1
        if is_reduced:
            raise DamagedError
        if bits.take(1):
            bits.take(64)
            bits.skip_golombs(bits.take(1))
            if bits.take(1):  # A decoder model moves the hint to where it is not looked for.
                return
        has_delay = bits.take(1)
        for _ in range(bits.take(5) + 1):
            bits.take(bits.take(17) & 31 > 7)
            bits.take(4 * bits.take(has_delay))
        bits.take(bits.take(4) + bits.take(4) + 2)
        self._id_bits = bits.take(4) + bits.take(3) + 3 if bits.take(1) else 0
        has_hints = bits.take(8) & 1
        bits.take(2 * has_hints)
        # 2 means that each frame chooses.
        self._screen_content = 2 if bits.take(1) else bits.take(1)
        self._whole_motion = 2 if not self._screen_content or bits.take(1) else bits.take(1)
        self._hint_bits = bits.take(3) + 1 if has_hints else 0

    def _frame(self, bits: _Bits) -> Header | None:
        if not self.settings:
            raise DamagedError
        if bits.take(1):
            return Header()
        kind, is_shown = bits.take(2), bits.take(1)
        if not is_shown:
            return None
        is_key, is_switch = kind == 0, kind == 3
        bits.take(1 if is_key or is_switch else 2)
        is_screen = bits.take(1) if self._screen_content == 2 else self._screen_content
        bits.take((is_screen and self._whole_motion == 2) + self._id_bits + (not is_switch))
        number = bits.take(self._hint_bits) if self._hint_bits else None
        return Header(True, 0 if is_key else None, False, number, 1 << self._hint_bits)


class Theora(HeaderReader):
    """Three packets of settings come first. An empty packet repeats the picture before it."""

    @staticmethod
    def heads(content: bytes) -> tuple[bytes, ...]:
        return (content[: 0xFFFF if content[:1] >= b"\x80" else 1],)

    def _unit(self, head: bytes) -> Header | None:
        if head >= b"\x80":
            self.settings[head[0], 0] = len(head).to_bytes(2) + head
            return None
        if len(self.settings) != 3:
            raise DamagedError
        return Header(recovery=0 if head and not head[0] & 64 else None)


READERS: dict[str, type[HeaderReader]] = {"h264": H264, "hevc": H265, "vp9": Vp9, "av1": Av1, "theora": Theora}
