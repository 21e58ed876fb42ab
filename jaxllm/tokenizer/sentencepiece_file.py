"""Turns a SentencePiece `tokenizer.model` into a `tokenizers` tokenizer that gives the same ids.

The conversion in `transformers` is not used. Its Llama class splits runs of spaces wrongly, and it
imports the protobuf classes of `sentencepiece`, which work only with the newest protobuf.
"""

import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from jaxllm.errors import CheckpointError

_SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # kinds of piece
_UNIGRAM, _BPE = 1, 2


class _Piece(NamedTuple):
    text: str
    score: float
    kind: int


class _Model(NamedTuple):
    pieces: list[_Piece]
    algorithm: int
    byte_fallback: bool
    has_suffix_spaces: bool
    character_map: bytes
    add_dummy_prefix: bool
    remove_extra_whitespaces: bool


def read_sentencepiece(path: Path, settings: dict[str, Any]) -> Tokenizer:
    """Builds the tokenizer for a model file. `settings` are those of `tokenizer_config.json`."""
    model = _parse(path)
    if model.algorithm not in (_UNIGRAM, _BPE) or model.has_suffix_spaces:
        raise CheckpointError(
            f"{path} is a kind of SentencePiece model that is not supported; these are BPE and "
            "Unigram, with spaces at the start of a piece"
        )
    # The config may rename pieces that the model holds in reserve.
    pieces, known = list(model.pieces), {piece.text for piece in model.pieces}
    for index, token in (settings.get("added_tokens_decoder") or {}).items():
        if int(index) < len(pieces) and token["content"] not in known:
            pieces[int(index)] = pieces[int(index)]._replace(text=token["content"])

    tokenizer = Tokenizer(_vocabulary(model._replace(pieces=pieces)))
    has_prefix = model.add_dummy_prefix and settings.get("add_prefix_space") is not False
    # With `legacy`, the text after each special token gets a leading space too. A model that
    # strips each stretch of its spaces needs that, or its words would run together.
    is_legacy = settings.get("legacy") is not False or model.remove_extra_whitespaces
    tidying: list[Any] = []
    if model.character_map:
        tidying.append(normalizers.Precompiled(model.character_map))
    if model.remove_extra_whitespaces:
        tidying.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    if has_prefix and is_legacy:
        tidying.append(normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence([*tidying, normalizers.Replace(" ", _SPACE)])

    splitting: list[Any] = []
    if has_prefix and not is_legacy:
        # `Metaspace` adds nothing to a text that already starts with its replacement, whereas
        # SentencePiece always does. So a plain space is added, and is replaced afterwards.
        splitting.append(pre_tokenizers.Metaspace(" ", "first", split=False))
        splitting.append(pre_tokenizers.Metaspace(_SPACE, "never", split=False))
    if whole := sorted((p.text for p in pieces if p.kind == _USER_DEFINED), key=len, reverse=True):
        splitting.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, whole))), "isolated"))
    if model.byte_fallback and (whole or model.algorithm == _UNIGRAM):
        # These look pieces up by their spelling, and would read the text "<0x41>" as that byte.
        splitting.append(pre_tokenizers.Split(Regex("<(?=0x[0-9A-F]{2}>)"), "merged_with_previous"))
    if splitting:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitting)

    joining = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    stripping = [decoders.Strip(" ", 1, 0)] if has_prefix else []
    tokenizer.decoder = decoders.Sequence([*joining, *stripping])
    special = [piece.text for piece in pieces if piece.kind in (_UNKNOWN, _CONTROL)]
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in special])
    return tokenizer


def _vocabulary(model: _Model) -> models.Model:
    pieces = model.pieces
    unknown = [piece.kind for piece in pieces].index(_UNKNOWN)
    if model.algorithm == _UNIGRAM:
        return models.Unigram([piece[:2] for piece in pieces], unknown, model.byte_fallback)
    # SentencePiece joins whichever neighbours give the piece with the best score.
    normal = {piece.text: piece.score for piece in pieces if piece.kind == _NORMAL}
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(normal, key=lambda text: (-normal[text], -len(text)))
        for cut in range(1, len(text))
        if text[:cut] in normal and text[cut:] in normal
    ]
    return models.BPE(
        {piece.text: index for index, piece in enumerate(pieces)},
        merges,
        unk_token=pieces[unknown].text,
        fuse_unk=True,
        byte_fallback=model.byte_fallback,
        # No merge makes a user-defined piece, so it must be looked up once it has been split off.
        ignore_merges=any(piece.kind == _USER_DEFINED for piece in pieces),
    )


def _parse(path: Path) -> _Model:
    """Parses the file by the field numbers and defaults of `sentencepiece_model.proto`."""
    try:
        message = _fields(path.read_bytes())
        pieces = []
        for piece in (dict(_fields(data)) for number, data in message if number == 1):
            [score] = struct.unpack("<f", struct.pack("<I", piece.get(2, 0)))
            pieces.append(_Piece(piece[1].decode(), score, piece.get(3, _NORMAL)))
        # These two come last, so a file that is cut short lacks them.
        trainer, normalizer = (dict(_fields(dict(message)[number])) for number in (2, 3))
    except (DecodeError, KeyError, TypeError, AttributeError, ValueError, struct.error) as error:
        raise CheckpointError(f"{path} is truncated, or is no SentencePiece model") from error
    return _Model(
        pieces,
        algorithm=trainer.get(3, _UNIGRAM),
        byte_fallback=bool(trainer.get(35, False)),
        has_suffix_spaces=bool(trainer.get(24, False)),
        character_map=normalizer.get(2, b""),
        add_dummy_prefix=bool(normalizer.get(3, True)),
        remove_extra_whitespaces=bool(normalizer.get(4, True)),
    )


def _fields(data: bytes) -> list[tuple[int, Any]]:
    """A protobuf message's fields by number. Strings and inner messages come as bytes."""
    return [(field.field_number, field.data) for field in UnknownFieldSet(Empty.FromString(data))]
