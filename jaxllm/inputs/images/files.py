"""Turns whatever a user gives as an image into upright RGB pixels. Nothing is ever fetched."""

import base64
import io
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from jaxllm.checks import Checks
from jaxllm.errors import RequestError

# Not all that Pillow knows: for EPS, it would run Ghostscript on a stranger's bytes.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_MAX_PIXELS = 80_000_000
_MAX_SIDE = 2**16  # resizing takes memory in proportion to a side, however thin the image is
# By EXIF orientation, what turns the stored pixels upright.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_check = Checks(RequestError)


def read_image(name: str, value: object) -> Image.Image:
    """Decodes `value` to a new RGB image, and leaves `value` as it is."""
    try:
        if isinstance(value, np.ndarray):
            value = _from_array(name, value)
        if isinstance(value, Image.Image):
            return _to_rgb(name, value)
        Image.init()
        formats = [kind for kind in _FORMATS if kind in Image.OPEN]
        with Image.open(_locate(name, value), formats=formats) as image:
            return _to_rgb(name, image)
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError.about(name, f"is not an image in any of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise RequestError.about(name, f"cannot be read: {error!s:.200}") from error


def _from_array(name: str, array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8:
        _check.refuse(f"{name}.dtype", "uint8", str(array.dtype))
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        _check.refuse(f"{name}.shape", "[height, width] or [height, width, 1, 3 or 4]", array.shape)
    _check_size(name, array.shape[1], array.shape[0])
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _locate(name: str, value: object) -> Path | io.BytesIO:
    if isinstance(value, bytes | bytearray | memoryview):
        return io.BytesIO(value)
    if not isinstance(value, str | os.PathLike):
        _check.refuse(name, "a PIL image, a uint8 array, bytes, a path or a data: URL", value)
    if isinstance(value, str) and value[:5].lower() == "data:":
        header, _, payload = value.partition(",")
        data = unquote_to_bytes(payload)
        return io.BytesIO(base64.b64decode(data) if header.lower().endswith(";base64") else data)
    if isinstance(value, str) and value[:8].lower().startswith(("http://", "https://")):
        raise RequestError.about(
            name, "is a web address, and jaxllm fetches nothing: give the bytes or a data: URL"
        )
    if not (path := Path(value).expanduser()).is_file():  # reading a pipe might never end
        raise RequestError.about(f"{name}:", f"there is no file {path!s:.200}")
    return path


def _check_size(name: str, width: int, height: int) -> None:
    if not 0 < width * height <= _MAX_PIXELS or max(width, height) > _MAX_SIDE:
        raise RequestError.about(
            name,
            f"is {width} by {height} pixels, but must have from 1 to {_MAX_SIDE:,} a side "
            f"and at most {_MAX_PIXELS:,} in all",
        )


def _upright(image: Image.Image) -> Image.Image:
    """Applies the EXIF orientation. Pillow's `exif_transpose` also rewrites every other tag, and
    fails if one is damaged."""
    image.load()  # damaged pixels are an error
    turn = None
    with suppress(Exception):  # viewers show an image with unreadable EXIF as it is stored
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _to_rgb(name: str, image: Image.Image) -> Image.Image:
    _check_size(name, *image.size)  # known from the header, before anything is decompressed
    if image.mode == "F":
        raise RequestError.about(
            name, "has floating-point pixels, whose range is unknown: use 8 bits"
        )
    image = _upright(image)
    if image.mode.startswith("I"):
        # Pillow would clip 16 bits, which leaves white. Its plain mode I may hold 8 bits or 16.
        levels = np.asarray(image).astype(np.int32).clip(0, 2**16 - 1)
        shift = 0 if image.mode == "I" and levels.max() < 2**8 else 8
        image = Image.fromarray((levels >> shift).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
