"""Laying calls out as the structs of native/calls.h and native/arguments.h, in which every field is 8 bytes."""

import math
import struct

from ds4serve.devices.arguments import Compressor, KvCache, Mixer, Norm, Routing, Rows
from ds4serve.devices.buffers import Buffer
from ds4serve.devices.experts import Board

# None is an absent buffer, and bytes are a struct that is laid out already.
Field = Buffer | None | int | float | bytes

ROUNDINGS = ("none", "fp8", "fp4")
NO_COMPRESSOR = (0, 0, None, None, 0.0, None, 0, None, None)

_HEADER, _VIEW, _INT, _FLOAT = (struct.Struct(layout) for layout in ("24sq", "4q", "q", "d"))


def call(name: str, *values: Field) -> bytes:
    body = fields(*values)
    return _HEADER.pack(name.encode(), len(body)) + body


def fields(*values: Field) -> bytes:
    return b"".join(map(_field, values))


def _field(value: Field) -> bytes:
    if isinstance(value, Buffer):
        return _VIEW.pack(value.address, len(value), math.prod(value.shape[1:]), value.stride)
    if isinstance(value, bytes):
        return value
    if value is None:
        return bytes(_VIEW.size)
    return _FLOAT.pack(value) if isinstance(value, float) else _INT.pack(value)


def rows(value: Rows) -> bytes:
    return fields(value.positions, value.slots, value.firsts, value.page_table, value.saves)


def norm(value: Norm) -> bytes:
    return fields(value.weight, float(value.epsilon))


def kv_cache(value: KvCache) -> bytes:
    return fields(value.keys, value.values, *value.keys.shape[1:])


def mixer(value: Mixer) -> bytes:
    return fields(value.weights, value.base, value.scale, value.rounds, float(value.epsilon))


def compressor(value: Compressor | None) -> bytes:
    if value is None:
        return fields(*NO_COMPRESSOR)
    pooling = fields(value.ratio, value.overlap, value.position_bias, norm(value.norm))
    return fields(pooling, value.frequencies, ROUNDINGS.index(value.rounding), value.carried, value.cache)


def routing(value: Routing) -> bytes:
    return fields(value.experts, value.weights)


def board(value: Board) -> bytes:
    return fields(value.scores, value.victims, value.cursors, value.uses, value.counts, value.slot_of, value.filled)
