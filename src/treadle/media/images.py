"""Turns image files into the pixels and tokens of a prompt, as Qwen2.5-VL's processor does."""

import hashlib
import math
import threading
from collections.abc import Mapping
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import numpy as np
import PIL.Image

from treadle.checkpoint.config import Config
from treadle.engine.images import Image
from treadle.engine.options import EngineOptions
from treadle.errors import RequestError
from treadle.layers.vision import VisionTower
from treadle.media.fetch import Fetcher

MAX_IMAGES = 64
MAX_PIXELS = 64_000_000  # of a file, before it is resized
MAX_REQUEST_PIXELS = 4 * MAX_PIXELS
MAX_ASPECT_RATIO = 200
ORIENTATION = 0x0112  # the EXIF tag
TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # from its values to Pillow's Transpose
FORMATS = ("PNG", "JPEG", "WEBP")
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class ImageReader:
    def __init__(self, folder: Path, tower: VisionTower, options: EngineOptions) -> None:
        config = Config.read(folder / "preprocessor_config.json", optional=True)
        if not config.keys:
            config = Config.read(folder / "processor_config.json", optional=True)
        config = config.flattened("image_processor")
        self._token, self._side = tower.image_token, tower.token_side
        self._decoding = threading.Lock()  # a file of a few kilobytes can decode to a gigabyte
        self._fetch = Fetcher(options.allowed_media_domains or [])

        def bound(key: str, newer_key: str, tokens: int) -> int:
            default = config.section("size").size(newer_key, tokens * self._side**2, maximum=2**31)
            return config.size(key, default, maximum=2**31)

        self._most = min(
            bound("max_pixels", "longest_edge", 1280), options.max_image_tokens * self._side**2
        )
        self._least = min(bound("min_pixels", "shortest_edge", 4), self._most)
        mean = config.get("image_mean", tuple[float, float, float], CLIP_MEAN)
        deviation = config.get("image_std", tuple[float, float, float], CLIP_STD)
        self._levels = ((np.arange(256)[:, None] / 255 - mean) / deviation).astype(np.float32)

    def insert(
        self, tokens: list[int], urls: Mapping[str, str], max_tokens: int
    ) -> tuple[list[int], tuple[Image, ...]]:
        """Widens each image's one token to its whole grid. `urls` are by their request fields."""
        if len(urls) > MAX_IMAGES:
            raise RequestError(f"A request may have at most {MAX_IMAGES} images.", "messages")
        places = [index for index, token in enumerate(tokens) if token == self._token]
        if len(places) != len(urls):
            raise RequestError(
                f"messages has {len(urls)} images, but the prompt has {len(places)} image tokens. "
                "Text may not hold that token, and the template must write one for each image.",
                "messages",
            )
        widened, images, pixels = list(tokens), [], 0
        for place, (field, url) in zip(places, urls.items(), strict=True):
            start, room = place + len(widened) - len(tokens), max_tokens - len(widened) + 1
            try:
                with _open(self._fetch(url)) as file:
                    if (pixels := pixels + file.width * file.height) > MAX_REQUEST_PIXELS:
                        raise ValueError(f"the request has more than {MAX_REQUEST_PIXELS:,} pixels")
                    with self._decoding:
                        image = self._read(file, start, room)
            except ValueError as error:
                raise RequestError(f"Cannot use the image in {field}: {error}.", field) from None
            widened[start : start + 1] = [self._token] * (image.end - start)
            images.append(image)
        return widened, tuple(images)

    def _read(self, file: PIL.Image.Image, start: int, room: int) -> Image:
        """Everything that its size can rule out is checked before it is decoded."""
        if (count := math.prod(self._grid(file))) > room:
            raise ValueError(
                f"it takes {count} tokens, and the context has room for {max(room, 0)}"
            )
        try:
            picture = _upright(_to_rgb(file), file)
        except Exception as error:  # Pillow's decoders fail in many ways
            raise ValueError(f"it is damaged ({error})") from None
        rows, columns = self._grid(picture)
        size = columns * self._side, rows * self._side
        pixels = np.asarray(picture.resize(size, PIL.Image.Resampling.BICUBIC))
        digest = hashlib.sha256(repr(size).encode() + pixels.tobytes()).digest()
        return Image(start, rows, columns, digest, pixels, self._levels)

    def _grid(self, picture: PIL.Image.Image) -> tuple[int, int]:
        """Rows and columns of tokens: the nearest to its own size that the bounds on area allow."""
        height, width, side = picture.height, picture.width, self._side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self._most:
            shrink = math.sqrt(height * width / self._most)
            return max(int(height / shrink / side), 1), max(int(width / shrink / side), 1)
        if rows * columns * side**2 < self._least:
            grow = math.sqrt(self._least / (height * width))
            return math.ceil(height * grow / side), math.ceil(width * grow / side)
        return rows, columns


def _open(data: bytes) -> PIL.Image.Image:
    too_large = ValueError(f"it has more than {MAX_PIXELS:,} pixels")
    try:
        file = PIL.Image.open(BytesIO(data), formats=FORMATS)
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except Exception:
        raise ValueError("it is not a PNG, JPEG or WebP file") from None
    if file.width * file.height > MAX_PIXELS:
        raise too_large
    if max(file.size) > MAX_ASPECT_RATIO * min(file.size):
        raise ValueError(f"one side is more than {MAX_ASPECT_RATIO} times the other")
    return file


def _to_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _upright(picture: PIL.Image.Image, file: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow's own function also rewrites the EXIF, and fails on cameras' sloppy tags."""
    with suppress(Exception):
        return picture.transpose(PIL.Image.Transpose(TURNS[file.getexif()[ORIENTATION]]))
    return picture
