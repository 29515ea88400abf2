import os
import struct
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as ValueType
from hypothesis import given, settings
from hypothesis import strategies as st

from ds4serve.errors import UserError
from ds4serve.weights.header import parse_header, read_header
from ds4serve.weights.tensor import QuantType


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def tensor(name=b"t", sizes=(32,), kind=QuantType.F32, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def file_of(keys=(), tensors=(), counts=None, version=3):
    counts = counts or (len(tensors), len(keys))
    return b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*keys, *tensors]) + bytes(512)


@pytest.fixture(scope="module")
def every_type(tmp_path_factory):
    path = tmp_path_factory.mktemp("header") / "every-type.gguf"
    writer = gguf.GGUFWriter(path, "any")
    writer.add_custom_alignment(128)
    values = {"UINT": 200, "INT": -100, "FLOAT": 0.1, "BOOL": True, "STRING": "naïve ｜ 字"}
    for kind in set(ValueType) - {ValueType.ARRAY}:
        value = values[kind.name.rstrip("0123456789")]
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 3, ValueType.ARRAY, kind)
    rng = np.random.default_rng(0)
    writer.add_tensor("vector", rng.random(5, np.float32))
    writer.add_tensor("table", rng.integers(9, size=(3, 2), dtype=np.int32))
    writer.add_tensor("experts", rng.integers(256, size=(2, 4, 68), dtype=np.uint8), raw_dtype=QuantType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("model", ["every_type", "tiny_granite", "tiny_deepseek4"])
def test_agrees_with_the_gguf_package(model, request):
    path = request.getfixturevalue(model)
    header, reader = read_header(path), gguf.GGUFReader(path)
    expected = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    assert header.metadata == expected
    assert [type(value) for value in header.metadata.values()] == [type(value) for value in expected.values()]
    for ours, theirs in zip(header.tensors, reader.tensors, strict=True):
        assert (ours.name, ours.type, ours.shape[::-1]) == (theirs.name, theirs.tensor_type, tuple(theirs.shape))
        assert ours.read().tobytes() == theirs.data.tobytes()


def test_a_file_cut_anywhere_is_called_truncated(every_type, refusal):
    data, last = every_type.read_bytes(), read_header(every_type).tensors[-1]
    for size in range(4, last.offset + last.nbytes):
        chunks = iter([data[:size]])
        assert "cut.gguf is truncated" in refusal(
            parse_header, lambda _, c=chunks: next(c, b""), size, Path("cut.gguf")
        )


def test_reads_little_more_than_the_header(tiny_deepseek4):
    with tiny_deepseek4.open("rb") as file:
        parse_header(file.read, tiny_deepseek4.stat().st_size, tiny_deepseek4)
        assert file.tell() <= 1 << 20 < tiny_deepseek4.stat().st_size


BAD_FILES = {
    "it is empty": b"",
    "starts with b'<html>": b"<html>\n<body>Not found</body></html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "version 1": file_of(version=1),
    "big-endian": file_of(version=3 << 24),
    "its tensor count is": file_of(counts=(2**63, 0)),
    "its key count is": file_of(counts=(0, 2**40)),
    "length of a name": file_of([struct.pack("<Q", 2**60)]),
    "isn't text": file_of([key(b"two\nlines", ValueType.UINT8, b"0")]),
    "more than 128 MiB": file_of([key(b"k", ValueType.STRING, struct.pack("<Q", 2**64 - 1))]),
    "length of k": file_of([key(b"k", ValueType.ARRAY, struct.pack("<IQ", ValueType.STRING, 2**50))]),
    "array of arrays": file_of([key(b"k", ValueType.ARRAY, struct.pack("<IQ", ValueType.ARRAY, 1) * 50)]),
    "unknown value type 99": file_of([key(b"k", 99, b"")]),
    "k appears twice": file_of([key(b"k", ValueType.UINT8, b"0")] * 2),
    "general.alignment": file_of([key(b"general.alignment", ValueType.UINT32, bytes(4))]),
    "5 dimensions": file_of(tensors=[tensor(sizes=(1,) * 5)]),
    "unknown type 999": file_of(tensors=[tensor(kind=999)]),
    "can't be Q8_0": file_of(tensors=[tensor(sizes=(33,), kind=QuantType.Q8_0)]),
    "can't be F32": file_of(tensors=[tensor(sizes=(4, 0))]),
    "t ends at byte 1,099,511,627": file_of(tensors=[tensor(offset=2**40)]),
    "t ends at byte 73,786,976,294": file_of(tensors=[tensor(sizes=(2**32, 2**32))]),
    "isn't aligned": file_of(tensors=[tensor(offset=4)]),
    "t and u overlap": file_of(tensors=[tensor(), tensor(b"u", offset=96)]),
}


@pytest.mark.parametrize("reason", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(reason, tmp_path, refusal):
    path = tmp_path / "bad.gguf"
    path.write_bytes(BAD_FILES[reason])
    message = refusal(read_header, path)
    assert message.startswith(str(path))
    assert reason in message


def test_what_is_not_a_file_is_refused(tmp_path, refusal):
    os.mkfifo(tmp_path / "pipe")
    assert "special file" in refusal(read_header, tmp_path / "pipe")
    assert "folder" in refusal(read_header, tmp_path)
    assert "No such file" in refusal(read_header, tmp_path / "absent.gguf")


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(4, 1300), st.integers(0, 255)), min_size=1, max_size=4))
def test_changed_bytes_give_a_header_or_a_user_error(every_type, changes):
    data = bytearray(every_type.read_bytes())
    for position, value in changes:
        data[position] = value
    chunks = iter([bytes(data)])
    with suppress(UserError):
        header = parse_header(lambda _: next(chunks, b""), len(data), every_type)
        assert all(entry.offset + entry.nbytes <= len(data) for entry in header.tensors)
