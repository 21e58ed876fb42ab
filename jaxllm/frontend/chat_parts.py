"""Separates a message's images from its text, for a model that reads both."""

from collections.abc import Mapping, Sequence

from jaxllm.types.checks import Checks
from jaxllm.types.errors import RequestError

_IMAGE_TYPES = ("image", "image_url", "image_pil")
_IMAGE_KEYS = (*_IMAGE_TYPES, "url", "path")
_check = Checks(RequestError)


def split_parts(name: str, parts: Sequence[object]) -> tuple[list[dict[str, str]], list[object]]:
    """The parts as a template takes them, and the images, which are not decoded yet."""
    result: list[dict[str, str]] = []
    images = []
    for index, part in enumerate(parts):
        where = f"{name}[{index}]"
        if not isinstance(part, Mapping):
            _check.refuse(where, "a dict with a type", part)
        if _check.choice(f"{where}.type", part.get("type"), ("text", *_IMAGE_TYPES)) != "text":
            images.append(_image(where, part))
            result.append({"type": "image"})
            continue
        # Kept apart, two texts could each hold half of a special token for the template to join.
        before = result.pop()["text"] if result and "text" in result[-1] else ""
        text = before + _check.text(f"{where}.text", part.get("text"))
        result.append({"type": "text", "text": text})
    return result or [{"type": "text", "text": ""}], images


def _image(name: str, part: Mapping[str, object]) -> object:
    given = [part[key] for key in _IMAGE_KEYS if part.get(key) is not None]
    if len(given) != 1:
        raise RequestError(f"{name} must have its image under just one of {', '.join(_IMAGE_KEYS)}")
    image = given[0].get("url") if isinstance(given[0], Mapping) else given[0]
    # Messages may come from a server's clients, who must not read its files. JSON has no Path.
    if isinstance(image, str) and image[:5].lower() != "data:":
        raise RequestError(
            f"{name}: in a message, an image that is a string must be a data: URL. Web addresses "
            "are never fetched, and a file must be given as a pathlib.Path"
        )
    return image
