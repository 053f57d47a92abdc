"""Small pictures for people: contact sheets, crops before and after, and plots of distributions."""

import io
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from robodata_pipelines.dataset.features import Feature
from robodata_pipelines.dataset.metadata import Stats
from robodata_pipelines.dataset.pictures import picture_at
from robodata_pipelines.dataset.reader import Dataset
from robodata_pipelines.pixels import Array

COLUMNS = 5
MOST_CAMERAS, _MOST_FEATURES, _MOST_DIMENSIONS = 8, 12, 16
_TILE, _GAP, _CAPTION = 144, 6, 18
_PAPER, _INK, _ACCENT, _PALE = (250, 250, 250), (35, 35, 45), (79, 67, 221), (190, 185, 245)
_MEDIAN = (255, 150, 0)


@dataclass(frozen=True)
class Tile:
    """One picture on a sheet, with a caption and perhaps a crop's box drawn on it."""

    picture: Array
    caption: str
    box: tuple[int, int, int, int] | None = None


def _thumbnail(tile: Tile) -> Image.Image:
    """Depth and labels are stretched to their own range."""
    picture = tile.picture
    if picture.dtype != np.uint8 or 0 < picture.max() < 32:
        values = np.nan_to_num(picture.astype(np.float32), posinf=0, neginf=0)
        picture = ((values - values.min()) / (np.ptp(values) or 1) * 255).astype(np.uint8)
    channels = picture[..., :3] if picture.shape[2] >= 3 else picture[..., 0]
    image = Image.fromarray(np.ascontiguousarray(channels)).convert("RGB")
    scale = min(_TILE / image.height, 2 * _TILE / image.width)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image = image.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.BILINEAR)
    if tile.box:
        top, left, height, width = (side * scale for side in tile.box)
        corner = max(left, left + width - 1), max(top, top + height - 1)
        ImageDraw.Draw(image).rectangle((left, top, *corner), outline=(255, 40, 40), width=2)
    return image


def sheet(rows: Mapping[str, Sequence[Tile]]) -> Image.Image:
    thumbnails = {title: [_thumbnail(tile) for tile in tiles] for title, tiles in rows.items()}
    widths = [sum(max(image.width, _TILE) + _GAP for image in images) for images in thumbnails.values()]
    row_height = _TILE + 2 * _CAPTION + _GAP
    page = Image.new("RGB", (max(360, *widths) + _GAP, len(rows) * row_height + _GAP), _PAPER)
    draw = ImageDraw.Draw(page)
    for number, (title, images) in enumerate(thumbnails.items()):
        x, y = _GAP, _GAP + number * row_height
        draw.text((x, y), title, _INK, ImageFont.load_default(13))
        for tile, image in zip(rows[title], images, strict=True):
            page.paste(image, (x, y + _CAPTION))
            draw.text((x, y + _CAPTION + _TILE + 2), tile.caption, _INK, ImageFont.load_default(11))
            x += max(image.width, _TILE) + _GAP
    return page


def spread(lengths: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs of episode and frame, from the start of the first episode to the end of the last."""
    episodes = np.linspace(0, len(lengths) - 1, COLUMNS).round().astype(int).tolist()
    frames = [(lengths[episode] - 1) * column // (COLUMNS - 1) for column, episode in enumerate(episodes)]
    return list(dict.fromkeys(zip(episodes, frames, strict=True)))


def contact_sheet(dataset: Dataset) -> Image.Image | None:
    places = spread([episode.length for episode in dataset.episodes])
    rows = defaultdict(list)
    for camera, (at, frame) in itertools.product(dataset.info.pictures[:MOST_CAMERAS], places):
        caption = f"episode {dataset.numbers[at]}, frame {frame}"
        rows[camera].append(Tile(picture_at(dataset, camera, at, frame), caption))
    return sheet(rows) if rows else None


def before_and_after(source: Dataset, cropped: Dataset, boxes: Mapping[str, tuple[int, int, int, int]]) -> Image.Image:
    rows = {}
    for camera, box in list(boxes.items())[:MOST_CAMERAS]:
        tiles = []
        for episode in (0, -1)[: len(cropped.episodes)]:
            frame = cropped.episodes[episode].length // 2
            before, after = (picture_at(dataset, camera, episode, frame) for dataset in (source, cropped))
            tiles.append(Tile(before, "before, {} x {}".format(*before.shape), box))
            tiles.append(Tile(after, "after, {} x {}".format(*after.shape)))
        rows[f"{camera}, box {list(box)}"] = tiles
    return sheet(rows)


def distributions(stats: Stats, features: Mapping[str, Feature]) -> Image.Image:
    """A box plot for each dimension, by its name and on its own scale, under a legend."""
    keys = ("min", "q01", "q10", "q50", "q90", "q99", "max")
    shown = dict(itertools.islice(stats.items(), _MOST_FEATURES))
    line, width, font = 13, 470, ImageFont.load_default(11)
    heights = [2 * line, 2 * line]
    page = Image.new("RGB", (2 * width, len(shown) * (_MOST_DIMENSIONS + 4) * line + 3 * line), _PAPER)
    draw = ImageDraw.Draw(page)
    legend = (("min to max", 0, _INK), ("1% to 99%", 2, _PALE), ("10% to 90%", 4, _ACCENT), ("median", 5, _MEDIAN))
    for number, (text, half, colour) in enumerate(legend):
        x = 8 + 120 * number
        draw.rectangle((x + 20 * (colour == _MEDIAN), line - half, x + 22, line + half), colour)
        draw.text((x + 28, line - 7), text, _INK, font)
    for name, entry in shown.items():
        rows = np.array([np.ravel(entry[key]) for key in keys], np.float64).T[:_MOST_DIMENSIONS]
        column, feature = heights.index(min(heights)), features[name]
        labels = ("red", "green", "blue") if feature.is_picture and not feature.is_depth else feature.dimensions
        left, y = column * width + 8, heights[column] + line // 2
        draw.text((left, y), name, _INK, ImageFont.load_default(13))
        for dimension, values in enumerate(rows):
            middle, low, high = y + (dimension + 2) * line, values.min(), values.max()
            row = left + 180 + (values / 2 - low / 2) / ((high / 2 - low / 2) or 1) * (width - 260)
            label = labels[dimension] if dimension < len(labels) else str(dimension)
            draw.text((left, middle - 7), label if len(label) <= 22 else f"{label[:8]}..{label[-12:]}", _INK, font)
            draw.text((left + 175, middle - 7), f"{low:.4g}", _INK, font, anchor="ra")
            draw.text((left + width - 75, middle - 7), f"{high:.4g}", _INK, font)
            draw.line((row[0], middle, row[6], middle), _INK)
            for start, stop, half, colour in ((1, 5, 2, _PALE), (2, 4, 4, _ACCENT)):
                x0, x1 = sorted(row[[start, stop]])
                draw.rectangle((x0, middle - half, x1, middle + half), colour)
            draw.line((row[3], middle - 5, row[3], middle + 5), _MEDIAN, 2)
        heights[column] += (len(rows) + 3) * line
    return page.crop((0, 0, page.width, max(heights)))


def encoded(image: Image.Image, kind: str = "JPEG") -> bytes:
    file = io.BytesIO()
    image.save(file, kind, quality=75, optimize=True)
    return file.getvalue()
