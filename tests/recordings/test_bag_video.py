"""Video in a bag. FFmpeg's encoders write it, and each picture shows its own number."""

import shutil
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest
from rosbags.typesys import get_types_from_msg

from robodata_pipelines import RobodataError, verify
from robodata_pipelines.recordings.streams import StreamReader
from robodata_pipelines.storage.places import locate
from tests.support.reading import convert
from tests.support.recordings import number_in, paint
from tests.support.timed import EPOCH, Bag, Rig

SIZE, STEP = (64, 128), 33_333_333
HEADER = "std_msgs/Header header\n"
TYPES = {
    "foxglove_msgs/msg/CompressedVideo": "builtin_interfaces/Time timestamp\nuint8[] data\nstring format",
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": (
        f"{HEADER}int32 width\nint32 height\nstring encoding\nuint64 pts\nuint8[] data"
    ),
    "theora_image_transport/msg/Packet": f"{HEADER}uint8[] data\nint64 granulepos\nint64 packetno",
}
ENCODERS = {
    "h264": ("libx264", "x264-params", "keyint={}:scenecut=0:bframes=0:rc-lookahead=0:"),
    "h265": ("libx265", "x265-params", "keyint={}:scenecut=0:bframes=0:log-level=none:repeat-headers=1:pools=1:"),
    "av1": ("libsvtav1", "svtav1-params", "keyint={}:lp=1:"),
    "vp9": ("libvpx-vp9", "g", "{}"),
}


def encoded(codec, options="", count=60, interval=30, pictures=None):
    name, key, values = ENCODERS[codec]
    encoder = av.CodecContext.create(name, "w")
    pictures = paint(range(count), SIZE) if pictures is None else pictures
    encoder.height, encoder.width, encoder.pix_fmt, encoder.time_base = *pictures.shape[1:3], "yuv420p", Fraction(1, 30)
    encoder.thread_count, encoder.options = 1, {key: (values.format(interval) + options).rstrip(":"), "crf": "15"}
    packets = []
    for number, picture in enumerate(pictures):
        frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
        frame.pts = number
        packets += encoder.encode(frame)
    return [bytes(packet) for packet in packets + encoder.encode(None)]


def record(words, packets, kind="CompressedVideo", bag=None, pts=lambda number: number):
    """`packets` are pairs of a picture's number and bytes."""
    bag = bag or Bag("mcap")
    for name, text in TYPES.items():
        bag.store.register(get_types_from_msg(text, name))
    for number, packet in packets:
        header, data = bag.header(number * STEP), np.frombuffer(packet, np.uint8)
        name, *fields = {
            "CompressedVideo": ("foxglove_msgs", header.stamp, data, words),
            "CompressedImage": ("sensor_msgs", header, words, data),
            "FFMPEGPacket": ("ffmpeg_image_transport_msgs", header, *SIZE[::-1], words, pts(number), data),
            "Packet": ("theora_image_transport", header, data, 0, number + 3),
        }[kind]
        bag.add("/top", number * STEP, bag.new(f"{name}/{kind}", *fields))
    return bag


def pictures_in(file):
    """The numbers by their times, and the pictures from a reader that has not surveyed the bag."""
    with StreamReader(locate(file.parent)) as reader:
        tree = reader.container(file.name).tree()
        assert tree.broken == {}
        stored = tree.arrays["top"]
        numbers = ((reader.container(file.name).times(stored.path).logged - EPOCH) // STEP).tolist()
    with StreamReader(locate(file.parent)) as reader:
        return numbers, np.concatenate(list(reader.container(file.name).blocks(stored.path, 0, stored.rows)))


def shown(raw, bag):
    numbers, pictures = pictures_in(bag.write(raw))
    assert [number_in(picture) for picture in pictures] == numbers
    assert np.abs(pictures - paint(numbers, SIZE).astype(float)).mean(axis=(1, 2, 3)).max() < 4
    return numbers


def without(packets, *lost):
    return [(number, packet) for number, packet in enumerate(packets) if number not in lost]


def units(packets):
    """A message for each unit."""
    pieces = ((number, piece) for number, packet in packets for piece in packet.split(b"\0\0\1")[1:])
    return [(number, b"\0\0\0\1" + piece.rstrip(b"\0")) for number, piece in pieces]


def test_a_lost_message_silences_the_camera_and_max_age_decides(raw, out):
    bag = record("h264", without(encoded("h264"), 8), bag=Bag("mcap").add_rig(Rig.of(), camera=None))
    bag.messages.sort()
    bag.write(raw)
    with pytest.raises(RobodataError, match=r"'top' is silent for 0\.77 s"):
        convert(raw)
    output = convert(raw, settings={"align": {"max_age": 1}})
    numbers = output.numbers()
    assert numbers == [7 if 7 < number < 30 else number for number in range(numbers[0], numbers[0] + len(numbers))]
    assert ("lost video packets" in output.remarks, verify(out, raw, workers=0).warnings) == (True, [])


@pytest.mark.parametrize(
    ("codec", "options", "words", "kind"),
    [
        ("h264", "", "h264", "CompressedImage"),
        ("h264", "slices=4:cqm=jvt:ref=4", "h264", "CompressedVideo"),
        ("h264", "open-gop=1:cabac=0", "libx264", "FFMPEGPacket"),
        ("h265", "", "hevc", "CompressedImage"),
        ("h265", "open-gop=0:ctu=16:slices=2", "h265", "CompressedVideo"),
        ("av1", "pred-struct=1", "av1", "CompressedVideo"),
        ("vp9", "", "vp9;yuv420p;bgr8;rgb8", "FFMPEGPacket"),
    ],
)
def test_each_codec_whole_joined_late_with_losses_and_restarted(raw, codec, options, words, kind):
    packets, every = encoded(codec, options), list(range(60))
    for lost, expected in (
        ((), every),
        ((0, 1), every[30:]),
        ((1,), every[:1] + every[30:]),
        ((8,), every[:8] + every[30:]),
        ((29,), every[:29] + every[30:]),
        ((30,), every[:30]),
    ):
        assert shown(raw, record(words, without(packets, *lost), kind)) == expected
    restarted = packets[:13] + encoded(codec, options, pictures=paint(range(13, 20), SIZE))
    bag = record(words, enumerate(restarted), kind, pts=lambda number: number % 13)
    assert shown(raw, bag) == every[:20]


@pytest.mark.parametrize("codec", ["h264", "h265", "av1", "vp9"])
@pytest.mark.parametrize("damage", [b"", b"\xff" * 50], ids=["empty", "overwritten"])
def test_a_packet_without_a_sound_header_is_a_loss(raw, codec, damage):
    packets = encoded(codec, "pred-struct=1" * (codec == "av1"), count=20, interval=16)
    packets[8] = damage
    assert shown(raw, record(codec, enumerate(packets))) == [*range(8), *range(16, 20)]


@pytest.mark.parametrize("codec", ["h264", "h265", "av1", "vp9"])
def test_a_packet_that_is_cut_short_is_never_shown(raw, codec):
    noise = np.random.default_rng(0).integers(0, 255, (10, 30, 40, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    packets = encoded(codec, "pred-struct=1" * (codec == "av1"), pictures=noise)
    packets[8] = packets[8][: len(packets[8]) // 2]
    file = record(codec, enumerate(packets)).write(raw)
    if codec == "av1":
        assert pictures_in(file)[0] == list(range(8))
    else:
        with pytest.raises(RobodataError, match="damaged at message 8"):
            pictures_in(file)


def test_slices_and_settings_in_messages_of_their_own(raw):
    pieces = units(without(encoded("h264", "slices=3:aud=1")))
    once = [(number, piece) for number, piece in pieces if number == 0 or piece[4] & 31 not in (7, 8)]
    assert shown(raw, record("h264", pieces)) == list(range(60))
    assert shown(raw, record("h264", [piece for piece in once if piece[0] != 8])) == [*range(8), *range(30, 60)]
    assert shown(raw, record("h265", units(without(encoded("h265", "ctu=16:slices=2"))))) == list(range(60))


def test_intra_refresh_is_shown_once_it_has_swept_the_picture(raw):
    packets = encoded("h264", "intra-refresh=1:ref=1", interval=10)
    assert shown(raw, record("h264", without(packets))) == list(range(60))
    numbers = shown(raw, record("h264", without(packets, 13)))
    assert (numbers[:13], 20 < numbers[13] <= 30) == (list(range(13)), True)
    assert numbers[13:] == list(range(numbers[13], 60))


def test_pts_shows_what_frame_num_cannot_but_may_be_a_time(raw):
    packets = encoded("h264")
    assert shown(raw, record("h264", without(packets, *range(5, 21)), "FFMPEGPacket")) == [*range(5), *range(30, 60)]
    for pts in (lambda number: 0, lambda number: 3000 * (number + number // 7)):
        assert shown(raw, record("h264", without(packets), "FFMPEGPacket", pts=pts)) == list(range(60))


def test_av1_with_hidden_frames_and_video_that_is_stored_out_of_order(raw):
    assert shown(raw, record("av1", without(encoded("av1")))) == list(range(60))
    assert shown(raw, record("h264", without(encoded("h264"), 8)[::-1])) == [*range(8), *range(30, 60)]


@pytest.mark.parametrize("codec", ["h264", "h265"])
def test_b_frames_are_refused(raw, codec):
    record(codec, enumerate(encoded(codec, "bframes=2:b-adapt=0:rc-lookahead=5"))).write(raw)
    with pytest.raises(RobodataError, match="B-frames"):
        convert(raw)


def test_frames_that_nothing_refers_to_leave_no_gap(raw):
    file = record("h264", enumerate(encoded("h264", "bframes=3:b-adapt=0:rc-lookahead=5"))).write(raw)
    with StreamReader(locate(raw)) as reader:
        assert reader.container(file.name).tree().arrays["top"].rows == 60


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="PyAV has no Theora encoder, and ffmpeg is not installed")
def test_theora(raw, tmp_path):
    numbers = [*range(11), 10, *range(12, 24)]
    planes = [picture[..., 0].tobytes() + b"\x80" * (SIZE[0] * SIZE[1] // 2) for picture in paint(numbers, SIZE)]
    command = "ffmpeg -v error -f rawvideo -pix_fmt yuv420p -s 128x64 -i - -c:v libtheora -q:v 10 -g 16 a.ogv"
    subprocess.run(command.split(), input=b"".join(planes), cwd=tmp_path, check=True)
    with av.open(tmp_path / "a.ogv") as file:
        extra, settings = file.streams.video[0].codec_context.extradata, []
        packets = {packet.pts: bytes(packet) for packet in file.demux() if packet.size}
        keys = [number for number, packet in packets.items() if not packet[0] & 64]
    while extra:
        size = int.from_bytes(extra[:2])
        settings, extra = [*settings, (len(settings) - 3, extra[2 : 2 + size])], extra[2 + size :]
    # libtheora writes an empty packet for a picture that repeats.
    messages = [(number, b"" if number == 11 else packets[number]) for number in range(24) if number != 13]
    found, pictures = pictures_in(record("", settings + messages, "Packet").write(raw))
    assert found == [*range(13), *range(min(key for key in keys if key > 13), 24)]
    assert np.abs(pictures - paint(np.array(numbers)[found], SIZE).astype(float)).mean() < 2
