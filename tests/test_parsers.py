"""The parsers written here: what is written reads back, and damage ends in our own error."""

import contextlib
import gzip
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import coco_string, example, masked_crc, record, runs_of
from support import UserError
from support.datasets import archives
from support.readers import rle, tfrecord

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
arrays = st.one_of(
    st.binary(min_size=1, max_size=200).map(lambda b: np.frombuffer(b, np.uint8)),
    st.lists(st.floats(width=32), min_size=1, max_size=40).map(np.float32),
)
features = st.dictionaries(st.text(min_size=1, max_size=8), arrays, min_size=1, max_size=4)
masks = st.builds(
    lambda seed, h, w, p: np.random.default_rng(seed).random((h, w)) < p,
    st.integers(0, 999),
    st.integers(1, 60),
    st.integers(1, 60),
    st.sampled_from([0, 0.002, 0.1, 0.5, 0.99, 1]),
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "some.tfrecords"


def schema_of(values):
    return {name: (array.dtype.type, array.shape) for name, array in values.items()}


def damaged(content, draw):
    at = draw(st.integers(0, len(content) - 1))
    return draw(
        st.sampled_from(
            [content[:at], content[:at] + bytes([content[at] ^ draw(st.integers(1, 255))]) + content[at + 1 :]]
        )
    )


def test_crc32c_check_value():
    assert tfrecord.crc32c(b"123456789") == 0xE3069283  # RFC 3720


@seeded
@given(st.lists(st.binary(min_size=4, max_size=5) | st.binary(max_size=300), max_size=9), st.booleans())
def test_records_round_trip(file, payloads, zipped):
    content = b"".join(map(record, payloads))
    file.write_bytes(gzip.compress(content) if zipped else content)
    assert [bytes(payload) for payload in tfrecord.records(file)] == payloads


@seeded
@given(st.lists(st.binary(min_size=20, max_size=21), min_size=1, max_size=6), st.booleans(), st.data())
def test_damaged_records_never_read_wrong(file, payloads, zipped, source):
    content = b"".join(map(record, payloads))
    file.write_bytes(broken := damaged(gzip.compress(content, mtime=0) if zipped else content, source.draw))
    try:
        read = [bytes(payload) for payload in tfrecord.records(file)]
    except UserError as error:
        assert str(file) in str(error)
    else:  # only a cut exactly between plain records, or a change in gzip's unchecked header, can pass
        assert (
            b"".join(map(record, read)) == (content if zipped and broken else broken) and read == payloads[: len(read)]
        )


def test_reading_stops_at_the_last_record_needed(file):
    file.write_bytes(record(b"one") + record(b"two") + b"rubbish")
    assert [bytes(payload) for payload in tfrecord.records(file, stop=2)] == [b"one", b"two"]


def test_a_huge_record_is_refused_unread(file):
    length = (1 << 40).to_bytes(8, "little")
    file.write_bytes(length + masked_crc(length))
    with pytest.raises(UserError, match="the limit is 64 MB"):
        list(tfrecord.records(file))


@seeded
@given(features)
def test_examples_round_trip_in_any_order(values):
    parsed = tfrecord.parse(memoryview(example(dict(reversed(values.items())))), schema_of(values))
    assert {name: array.tobytes() for name, array in parsed.items()} == {
        name: array.tobytes() for name, array in values.items()
    }


@seeded
@given(features, st.data())
def test_damaged_examples_end_in_our_error(file, values, source):
    file.write_bytes(record(damaged(example(values), source.draw)))
    try:
        (block,) = tfrecord.examples(file, schema_of(values), None, 4)
    except UserError as error:
        assert "record 0" in str(error)
    else:
        assert sum(block[name][0].tobytes() != array.tobytes() for name, array in values.items()) <= 1


@seeded
@given(masks)
def test_run_length_codes_round_trip(mask):
    by_column = runs_of(mask.T.ravel())
    assert np.array_equal(rle.coco(by_column, *mask.shape), mask)
    assert np.array_equal(rle.coco(coco_string(by_column), *mask.shape), mask)
    assert np.array_equal(rle.decimal(",".join(map(str, runs_of(mask.ravel()))), *mask.shape), mask)


@seeded
@given(masks, st.booleans(), st.data())
def test_damaged_run_lengths_end_in_our_error(mask, packed, source):
    runs = runs_of(mask.ravel())
    text = damaged((coco_string(runs) if packed else ",".join(map(str, runs))).encode(), source.draw).decode("latin-1")
    with contextlib.suppress(UserError), archives.naming("scene.json"):
        assert (rle.coco if packed else rle.decimal)(text, *mask.shape).shape == mask.shape


def test_coco_strings_of_a_real_scene(samples):
    packed = json.loads((samples / "ptr/obj_masks_compressed.json").read_text())
    listed = json.loads((samples / "ptr/scenes/PTR_new_000000.json").read_text())["objects"]
    assert [rle.unpack(mask["counts"]) for mask in packed] == [o["obj_mask"]["counts"] for o in listed]


@pytest.mark.parametrize("wrapped, indent, encoding", [(False, None, "utf-8"), (True, 2, "utf-8-sig")])
def test_long_json_lists_stream(wrapped, indent, encoding):
    items = [{"name": f"é ] {i}", "boxes": [i] * 9} for i in range(4000)]
    content = json.dumps({"info": {}, "scenes": items} if wrapped else items, indent=indent, ensure_ascii=False).encode(
        encoding
    )

    def read(content):
        return list(archives.json_items(archives.Member("", "labels.json", 0, lambda: io.BytesIO(content)), chunk=777))

    assert read(content) == items
    with pytest.raises(UserError, match="labels.json is cut off"):
        read(content[:-40])
