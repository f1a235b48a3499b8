"""A GGUF header, against the `gguf` package's reader and against damage."""

import struct

import gguf
import numpy as np
import pytest

from spanwise import SpanwiseError
from spanwise.checkpoint.gguf.header import read_header, read_tensor
from spanwise.checkpoint.gguf.naming import source_of_file
from support.gguf_files import write_stub

pytestmark = pytest.mark.transformers4


def refused(path):
    with pytest.raises(SpanwiseError) as caught:
        read_header(*source_of_file(path))
    return str(caught.value)


def test_it_agrees_with_the_reference(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(128)
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"):
        getattr(writer, f"add_{kind}")(kind, 0.1 if "float" in kind else 7 if "u" in kind else -7)
    writer.add_bool("bool", True)
    writer.add_array("numbers", [0.5, -2.0])
    writer.add_token_list([f"é{number}" * 20 for number in range(1500)])  # longer than the first read
    blocks = np.random.default_rng(0).integers(1, 255, (3, 2, 2 * 144), dtype=np.uint8)
    writer.add_tensor("odd", np.ones(3, np.float16))
    writer.add_tensor("experts", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    source, name = source_of_file(path)
    header, reference = read_header(source, name), gguf.GGUFReader(path)
    assert header.metadata == {key: each.contents() for key, each in reference.fields.items() if key[:5] != "GGUF."}
    assert [(each.name, each.shape[::-1], each.type, each.offset, each.size) for each in header.tensors.values()] == [
        (each.name, tuple(each.shape), each.tensor_type, each.data_offset, each.n_bytes) for each in reference.tensors
    ]
    assert read_tensor(source, header.tensors["experts"]) == blocks.tobytes()


def test_parts_are_joined_from_any_and_must_all_be_there(tmp_path):
    parts = write_stub(tmp_path / "m.gguf", parts=3)
    source, name = source_of_file(parts[1])
    header = read_header(source, name)
    assert (header.architecture, header.files) == ("llama", tuple(part.name for part in parts))
    assert [np.frombuffer(read_tensor(source, each), np.float32)[0] // 1 for each in header.tensors.values()] == [
        0,
        1,
        2,
    ]
    parts[2].write_bytes(parts[1].read_bytes())
    assert "don't belong together" in refused(parts[0])
    parts[2].unlink()
    assert "lacks m-00003-of-00003.gguf" in refused(parts[0])
    assert "comes in 3 part(s)" in refused(parts[0].rename(tmp_path / "renamed.gguf"))


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    [path] = write_stub(tmp_path / "m.gguf", tokens=["a", "bc"])
    whole = path.read_bytes()
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        assert "is truncated" in refused(path), size


@pytest.mark.parametrize(
    ("after", "data", "said"),
    [
        (b"", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"", b"<!DOCTYPE html>", "not a GGUF file"),
        (b"GGUF", struct.pack(">I", 3), "big-endian"),
        (b"GGUF", struct.pack("<IQQ", 3, 2**62, 2**62) + bytes(64), "zeros for a name"),
        (b"general.architecture", struct.pack("<I", 99), "can't be read"),
        (b"general.architecture", struct.pack("<IQ", 8, 2**63), "beyond reason"),
        (b"ggml.tokens", struct.pack("<IIQ", 9, 8, 2**61), "beyond reason"),
        (b"ffn_up.weight", struct.pack("<I", 2**31), "dimensions"),
        (b"ffn_up.weight", struct.pack("<IQQ", 2, 2**40, 2**40), "is truncated"),
        (b"ffn_up.weight", struct.pack("<IQQI", 2, 32, 2, 12), "not whole blocks of Q4_K"),
        (b"ffn_up.weight", struct.pack("<IQQI", 2, 32, 2, 140), "has type 140"),
    ],
)
def test_damage_is_named(tmp_path, after, data, said):
    [path] = write_stub(tmp_path / "m.gguf", tokens=["a", "bc"])
    whole = path.read_bytes()
    at = whole.index(after) + len(after)
    path.write_bytes(whole[:at] + data + whole[at + len(data) :])
    assert said in refused(path)


def test_a_type_that_is_newer_than_the_package(tmp_path):
    [path] = write_stub(tmp_path / "m.gguf")
    path.write_bytes(path.read_bytes().replace(struct.pack("<QQI", 32, 2, 0), struct.pack("<QQI", 64, 2, 42)))
    [tensor] = read_header(*source_of_file(path)).tensors.values()
    assert (tensor.type.name, tensor.size) == ("Q2_0", 36)
