"""Turns image files into the pixels and tokens of a prompt, as Qwen's image processor does."""

import hashlib
import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import numpy as np
import PIL.Image

from treadle.checkpoint.config import Config
from treadle.engine.images import Image
from treadle.engine.options import EngineOptions
from treadle.errors import ContextLengthError, RequestError
from treadle.layers.vision import VisionTower
from treadle.media.fetch import MediaFetcher, is_data_url

MAX_IMAGES = 64
MAX_PIXELS = 64_000_000  # of a file, before it is resized
MAX_REQUEST_PIXELS = 4 * MAX_PIXELS
MAX_ASPECT_RATIO = 200
MAX_REQUEST_SECONDS = 60  # after which no more of a request's images are fetched
EXIF_ORIENTATION = 0x0112  # the tag's number
# Maps the tag's values to those of Pillow's Transpose.
TRANSPOSE_BY_ORIENTATION = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
FORMATS = ("PNG", "JPEG", "WEBP")


class ImageReader:
    """Fetches, decodes and resizes a request's images, as the model's preprocessor config says."""

    def __init__(self, folder: Path, tower: VisionTower, options: EngineOptions) -> None:
        config = Config.read(folder / "preprocessor_config.json", optional=True)
        if not config.keys:
            config = Config.read(folder / "processor_config.json", optional=True)
        config = config.flattened("image_processor")
        self._image_token_id = tower.image_token_id
        self._token_side = tower.token_side  # in pixels
        # One image is decoded at a time, since a file of a few kilobytes can decode to a gigabyte.
        self._decode_lock = threading.Lock()
        self._fetcher = MediaFetcher(options.allowed_media_domains or [])
        pixels_per_token, defaults = self._token_side**2, tower.image_defaults

        def read_area_bound(key: str, newer_key: str, default_tokens: int) -> int:
            """Return a bound on an image's area in pixels, from `key` or else size.`newer_key`."""
            default = default_tokens * pixels_per_token
            default = config.section("size").get_positive_int(newer_key, default, maximum=2**31)
            return config.get_positive_int(key, default, maximum=2**31)

        self._max_pixels = min(
            read_area_bound("max_pixels", "longest_edge", defaults.max_tokens),
            options.max_image_tokens * pixels_per_token,
        )
        self._min_pixels = min(
            read_area_bound("min_pixels", "shortest_edge", defaults.min_tokens), self._max_pixels
        )
        mean = config.get("image_mean", tuple[float, float, float], defaults.mean)
        std = config.get("image_std", tuple[float, float, float], defaults.std)
        # [256, 3]: the normalised value of each byte in each channel.
        self._normalised_levels = ((np.arange(256)[:, None] / 255 - mean) / std).astype(np.float32)

    def expand_placeholders(
        self,
        tokens: list[int],
        urls: Mapping[str, str],
        max_tokens: int,
        check_cancelled: Callable[[], None],
    ) -> tuple[list[int], tuple[Image, ...]]:
        """Load a request's images, and expand each one's placeholder token to its full length.

        `urls` maps each image's request field to its URL, in the prompt's order. Return the new
        prompt and the images. Raises RequestError, naming the field, for an image that cannot be
        used or that would take the prompt past `max_tokens`. `check_cancelled` is called before
        each image.
        """
        if len(urls) > MAX_IMAGES:
            raise RequestError(f"A request may have at most {MAX_IMAGES} images.", "messages")
        placeholders = [
            index for index, token in enumerate(tokens) if token == self._image_token_id
        ]
        if len(placeholders) != len(urls):
            raise RequestError(
                f"messages has {len(urls)} images, "
                f"but the prompt has {len(placeholders)} image tokens. "
                "Text may not hold that token, and the template must write one for each image.",
                "messages",
            )
        expanded = list(tokens)
        images = []
        total_pixels = 0
        deadline = time.monotonic() + MAX_REQUEST_SECONDS
        for placeholder, (field, url) in zip(placeholders, urls.items(), strict=True):
            start = placeholder + len(expanded) - len(tokens)
            max_image_tokens = max_tokens - len(expanded) + 1  # it replaces its placeholder
            check_cancelled()
            try:
                if time.monotonic() > deadline and not is_data_url(url):
                    raise ValueError(f"those before it took over {MAX_REQUEST_SECONDS} s")
                with _open_image(self._fetcher.fetch(url)) as file:
                    total_pixels += file.width * file.height
                    if total_pixels > MAX_REQUEST_PIXELS:
                        raise ValueError(f"the request has more than {MAX_REQUEST_PIXELS:,} pixels")
                    with self._decode_lock:
                        image = self._decode(file, start, max_image_tokens)
            except ValueError as error:
                problem = f"Cannot use the image in {field}: {error}."
                raise RequestError(problem, field, getattr(error, "code", None)) from None
            expanded[start : start + 1] = [self._image_token_id] * (image.end - start)
            images.append(image)
        return expanded, tuple(images)

    def _decode(self, file: PIL.Image.Image, start: int, max_tokens: int) -> Image:
        """Decode and resize an opened file into an Image whose tokens begin at `start`.

        Raises ValueError if it is damaged, or, before decoding, if it needs over `max_tokens`.
        """
        num_tokens = math.prod(self._token_grid(file))
        if num_tokens > max_tokens:
            raise ContextLengthError(
                f"it takes {num_tokens} tokens, and the context has room for {max(max_tokens, 0)}"
            )
        try:
            picture = _apply_exif_orientation(_to_rgb(file), file)
        except Exception as error:  # Pillow's decoders fail in many ways
            raise ValueError(f"it is damaged ({error})") from None
        num_rows, num_columns = self._token_grid(picture)
        size = num_columns * self._token_side, num_rows * self._token_side
        pixels = np.asarray(picture.resize(size, PIL.Image.Resampling.BICUBIC))
        digest = hashlib.sha256(repr(size).encode() + pixels.tobytes()).digest()
        return Image(start, num_rows, num_columns, digest, pixels, self._normalised_levels)

    def _token_grid(self, picture: PIL.Image.Image) -> tuple[int, int]:
        """Return the rows and columns of tokens that a picture is resized to.

        This is Qwen's smart_resize: the nearest to the picture's size that the area bounds allow.
        """
        height, width, side = picture.height, picture.width, self._token_side
        num_rows, num_columns = round(height / side), round(width / side)
        if num_rows * num_columns * side**2 > self._max_pixels:
            shrink = math.sqrt(height * width / self._max_pixels)
            return max(int(height / shrink / side), 1), max(int(width / shrink / side), 1)
        if num_rows * num_columns * side**2 < self._min_pixels:
            grow = math.sqrt(self._min_pixels / (height * width))
            return math.ceil(height * grow / side), math.ceil(width * grow / side)
        return num_rows, num_columns


def _open_image(data: bytes) -> PIL.Image.Image:
    """Open an image file without decoding it. Raises ValueError for a bad format or size."""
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
    """Decode a picture to 8-bit RGB, with white behind any transparency."""
    if picture.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _apply_exif_orientation(picture: PIL.Image.Image, file: PIL.Image.Image) -> PIL.Image.Image:
    """Rotate or flip a decoded picture as its file's EXIF says, if that can be read.

    Pillow's exif_transpose also rewrites the EXIF, and fails on cameras' malformed tags.
    """
    with suppress(Exception):
        method = TRANSPOSE_BY_ORIENTATION[file.getexif()[EXIF_ORIENTATION]]
        return picture.transpose(PIL.Image.Transpose(method))
    return picture
