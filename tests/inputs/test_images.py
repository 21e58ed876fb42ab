import base64
import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from cachetools import LRUCache
from PIL import Image, ImageOps

from jaxllm import RequestError
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.inputs.images.files import read_image
from tests.support.engines import compilations
from tests.support.image_readers import open_reader
from tests.support.vision import (
    IMAGE_ID,
    LAYOUT_TOKENS,
    image_part,
    picture,
    text_part,
    write_vision_model,
)

PIXELS = picture(30, 10)
GREY = PIXELS[..., 0]


def encoded(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def claiming(width, height):
    """A small PNG whose header claims this size."""
    data = encoded(PIXELS)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def pixels_of(value):
    return np.asarray(read_image("image", value))


URL = "data:image/png;base64," + base64.b64encode(encoded(PIXELS)).decode()


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    return open_reader(write_vision_model(tmp_path_factory.mktemp("vision")))


@pytest.fixture
def reader(opened):
    opened[0]._cache.clear()
    return opened[0]


@pytest.fixture
def tiles_read(reader, monkeypatch):
    tiles, run = [], reader._run_tower
    monkeypatch.setattr(reader, "_run_tower", lambda tile: tiles.append(tile) or run(tile))
    return tiles


@pytest.fixture
def render(opened):
    def render(content, reads_images=True):
        messages = [{"role": "user", "content": content}]
        return ChatTemplate(opened[1], reads_images=reads_images).render(messages)[:3]

    return render


def test_every_form_gives_the_same_pixels(tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := encoded(PIXELS))
    forms = [PIXELS, np.asfortranarray(PIXELS), Image.fromarray(PIXELS), bytearray(data), data]
    for form in *forms, path, str(path), URL, encoded(PIXELS, "BMP"):
        np.testing.assert_array_equal(pixels_of(form), PIXELS)


def test_grey_of_8_and_16_bits():
    deep = GREY.astype(np.uint16) * 257
    forms = [GREY, GREY[..., None], encoded(GREY), Image.fromarray(GREY).convert("I")]
    for form in *forms, encoded(deep), encoded(deep, "PPM"), encoded(deep.astype(">u2"), "TIFF"):
        np.testing.assert_array_equal(pixels_of(form), np.dstack([GREY] * 3))


def test_palette_and_cmyk():
    few_colours = PIXELS & 0xC0
    image = Image.fromarray(few_colours)
    for form in encoded(image.quantize()), encoded(image.convert("CMYK"), "TIFF"):
        np.testing.assert_array_equal(pixels_of(form), few_colours)


def test_what_is_transparent_is_white():
    rgba = np.uint8([[[9, 8, 7, 255], [9, 8, 7, 0]]])
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 8, 7, 0, 0, 0])
    for form in rgba, encoded(rgba), encoded(palette, transparency=1):
        assert pixels_of(form).tolist() == [[[9, 8, 7], [255, 255, 255]]]


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: stored a quarter turn anticlockwise
    data = encoded(np.rot90(PIXELS), exif=exif)
    given = Image.open(io.BytesIO(data))
    for form in data, given:
        np.testing.assert_array_equal(pixels_of(form), PIXELS)
    assert given.size == (10, 30)


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_that_of_pillow(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(PIXELS, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(pixels_of(data), expected)


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_damaged_exif_does_not_hide_sound_pixels(kind):
    for exif in b"not a TIFF header", b"II*\0":
        data = encoded(PIXELS, kind, exif=exif, lossless=True)
        np.testing.assert_array_equal(pixels_of(data), PIXELS)
    # A sound orientation, beside a resolution that is text.
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    exif = b"II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    data = encoded(np.rot90(PIXELS), kind, exif=exif, lossless=True)
    np.testing.assert_array_equal(pixels_of(data), PIXELS)


BAD_IMAGES = {
    "not an image in any of PNG": b"hello",
    "not an image": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n",
    "truncated": encoded(PIXELS)[:300],
    "cannot be read": "data:image/png;base64,A",
    "no file no-such.png": "no-such.png",
    "no file .$": Path(),
    "fetches nothing": "https://example.invalid/cat.png",
    "0 by 4 pixels": Image.new("RGB", (0, 4)),
    "4 by 0 pixels": np.zeros((0, 4, 3), np.uint8),
    "9000 by 9000 pixels": claiming(9000, 9000),
    "1 by 70000 pixels": claiming(1, 70000),
    "decompression bomb": claiming(60000, 60000),
    "shape must be": PIXELS.transpose(2, 0, 1),
    "dtype must be uint8": PIXELS / 255,
    "floating-point": Image.new("F", (4, 4)),
    "must be a PIL image": None,
}


@pytest.mark.parametrize("message", BAD_IMAGES)
def test_a_bad_image_is_named_before_the_tower_runs(message, reader, tiles_read):
    with pytest.raises(RequestError, match=rf"^images\[1\].*{message}"):
        reader.expand([IMAGE_ID] * 2, [PIXELS, BAD_IMAGES[message]], 512)
    assert not tiles_read


@pytest.mark.parametrize(("places", "count"), [(0, 1), (1, 2), (1, 0), (3, 2)])
def test_images_and_places_must_pair_up(places, count, reader):
    with pytest.raises(RequestError, match=rf"^images\[{min(places, count)}\]"):
        reader.expand([5, *[IMAGE_ID] * places], [PIXELS] * count, 512)


def test_no_images_give_no_rows(reader):
    ids, rows, _ = reader.expand([5, 6], [], 512)
    assert (ids, rows.shape) == ([5, 6], (0, 64))


def test_too_long_a_prompt_is_refused_before_the_tower_runs(reader, tiles_read):
    prompt = [5, IMAGE_ID, 6, IMAGE_ID, 7]
    length = len(reader.expand(prompt, [PIXELS] * 2, 512)[0])
    tiles_read.clear()
    others = [picture(30, 10, seed) for seed in (1, 2)]
    with pytest.raises(RequestError, match=rf"images\[1\].* {length}, but max_model_len"):
        reader.expand(prompt, others, length - 1)
    assert not tiles_read
    assert len(reader.expand(prompt, others, length)[0]) == length


def test_ids_that_are_expanded_already_stay_as_they_are(reader):
    pair = [PIXELS, picture(10, 10)]
    ids, rows, _ = reader.expand([IMAGE_ID, IMAGE_ID, 7], pair, 512)
    half, _, _ = reader.expand([IMAGE_ID], PIXELS, 512)
    for given in ids, [*half, IMAGE_ID, 7]:
        again, same, _ = reader.expand(given, pair, len(ids))
        assert again == ids
        np.testing.assert_array_equal(same, rows)
    with pytest.raises(RequestError, match="processor"):
        reader.expand(half, pair[1], 512)


def test_rows_are_shared_only_under_one_salt(reader, tiles_read):
    counts = []
    for salt in "a", "a", "b":
        tiles_read.clear()
        reader.expand([IMAGE_ID], picture(9, 9, seed=7), 512, cache_salt=salt)
        counts.append(len(tiles_read))
    assert counts[0] == counts[2] > counts[1] == 0


def test_equal_pixels_run_the_tower_once(reader, tiles_read):
    def expand(image):
        return reader.expand([IMAGE_ID] * 2, [image, PIXELS], 512)[1]

    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(expand, [PIXELS, URL, encoded(PIXELS)])
    first[:] = 0  # a caller's rows are its own
    np.testing.assert_array_equal(expand(PIXELS), others[0])
    assert len(tiles_read) == 4
    expand(PIXELS.reshape(30, 10, 3))
    assert len(tiles_read) == 8


def test_the_cache_drops_the_least_recently_used(reader, tiles_read, monkeypatch):
    room_for_two = LRUCache(100, reader._cache.getsizeof)
    monkeypatch.setattr(reader, "_cache", room_for_two)
    runs = []
    for seed in 0, 1, 0, 2, 0, 1:
        tiles_read.clear()
        reader.expand([IMAGE_ID], picture(30, 10, seed), 512)
        runs.append(bool(tiles_read))
    assert runs == [True, True, False, True, False, True]


def test_nothing_compiles_after_warm_up_whatever_the_callers_settings(tmp_path):
    reader, _ = open_reader(write_vision_model(tmp_path))
    with compilations() as events:
        reader.warm_up()
    assert events
    with compilations() as events, jax.enable_x64(True), jax.transfer_guard("disallow"):
        for size in (1, 1), (500, 3), (40, 70):
            reader.expand([IMAGE_ID], picture(*size), 512)
    assert not events


@pytest.mark.parametrize(
    ("part", "image"),
    [
        (image_part(PIXELS), PIXELS),
        (image_part(URL), URL),
        ({"type": "image_pil", "image_pil": PIXELS}, PIXELS),
        ({"type": "image", "url": URL}, URL),
        ({"type": "image", "path": (path := Path("a.png"))}, path),
        ({"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}, URL),
    ],
)
def test_image_parts(part, image, render):
    text, ids, [found] = render([text_part("a"), part, text_part("b")])
    assert (text, ids.count(IMAGE_ID)) == ("<s><|user|>a<image>b</s><|assistant|>", 1)
    assert found is image


def test_plain_content_reaches_the_template_as_parts(render):
    assert render("Hi") == render([text_part("Hi")])
    assert render("Hi")[::2] == ("<s><|user|>Hi</s><|assistant|>", [])


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (image_part("a.png"), "pathlib.Path"),
        ({"type": "image", "path": "a.png"}, "pathlib.Path"),
        ({"type": "image_url", "image_url": {"url": "https://example.invalid/"}}, "never fetched"),
        ({"type": "image"}, "just one of"),
        ({"type": "video"}, "type must be one of"),
        ("Hi", "a dict"),
    ],
)
def test_bad_parts(part, message, render):
    with pytest.raises(RequestError, match=rf"^messages\[0\]\.content\[1\].*{message}"):
        render([text_part("a"), part])


def test_a_text_model_refuses_image_parts(render):
    with pytest.raises(RequestError, match="reads only text"):
        render([image_part(PIXELS)], reads_images=False)


def test_text_that_spells_a_layout_token_stays_text(render):
    spelled = "".join(LAYOUT_TOKENS)
    parts = [text_part(spelled + "<ima"), text_part("ge>"), image_part(PIXELS)]
    text, ids, _ = render(parts)
    assert f"{spelled}<image><image>" in text
    assert [i for i in ids if i >= IMAGE_ID] == [IMAGE_ID]
