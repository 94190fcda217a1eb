"""TFRecord files of `tf.train.Example`s, read without TensorFlow.

A file, gzipped as a whole or not, is a row of records:

    length (8 bytes)   checksum of the length (4)   payload   checksum of the payload (4)

The payload is a protobuf: nested (tag, length, body) fields that end in named lists of bytes or floats.
"""

import gzip
import struct
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from support import UserError

LARGEST_RECORD = 64 << 20  # the largest official one, CLEVR's, has 3.2 MB
CHECK_EVERY = 4096  # records
Schema = dict[str, tuple[type, tuple[int, ...]]]  # name -> (np.uint8 or np.float32, shape)

TABLE = list(range(256))
for _ in range(8):
    TABLE = [value >> 1 ^ 0x82F63B78 * (value & 1) for value in TABLE]


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = TABLE[(crc ^ byte) & 255] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def unmasked(stored: bytes) -> int:
    """The file holds each checksum rotated, plus a constant."""
    value = (int.from_bytes(stored, "little") - 0xA282EAD8) & 0xFFFFFFFF
    return (value << 15 | value >> 17) & 0xFFFFFFFF


class Checksums:
    """Checks thousands of records for the price of one, since Python is too slow to check each.

    For an odd number of strings of one length, crc(a ^ b ^ c) = crc(a) ^ crc(b) ^ crc(c). Damage
    goes unseen only if two records have the same bits flipped at the same offsets.
    """

    def __init__(self, length: int) -> None:
        self.mixed, self.expected, self.count = np.zeros(length, np.uint8), 0, 0

    def add(self, payload: memoryview, crc: int) -> None:
        self.mixed ^= np.frombuffer(payload, np.uint8)
        self.expected, self.count = self.expected ^ crc, self.count + 1

    def hold(self) -> bool:
        zeros = 0 if self.count % 2 else crc_of_zeros(len(self.mixed))
        return crc32c(self.mixed.tobytes()) ^ zeros == self.expected


@cache
def crc_of_zeros(length: int) -> int:
    return crc32c(bytes(length))


def records(path: Path, stop: int | None = None) -> Iterator[memoryview]:
    """The payloads of the first `stop` records. They are proven whole only when the iteration ends."""
    with path.open("rb") as file:
        zipped = file.read(3) == b"\x1f\x8b\x08"
    count, checksums, last_head = 0, Checksums(0), b""

    def check() -> None:
        if not checksums.hold():
            raise UserError(f"{path} is corrupt: a checksum fails in the {checksums.count:,} records before {count:,}")

    try:
        with gzip.open(path) if zipped else path.open("rb") as stream:
            while count != stop and (head := stream.read(12)):
                if len(head) < 12:
                    raise EOFError
                if head != last_head or checksums.count == CHECK_EVERY:
                    check()
                    if crc32c(head[:8]) != unmasked(head[8:]):
                        fault = f"corrupt at record {count:,}" if count else "not a TFRecord file"
                        raise UserError(f"{path} is {fault}")
                    (length,) = struct.unpack_from("<Q", head)
                    if length > LARGEST_RECORD:
                        raise UserError(f"{path} has a larger record, but the limit is {LARGEST_RECORD >> 20} MB")
                    checksums, last_head = Checksums(length), head
                body = memoryview(stream.read(length + 4))
                if len(body) < length + 4:
                    raise EOFError
                checksums.add(body[:-4], unmasked(bytes(body[-4:])))
                count += 1
                yield body[:-4]
    except EOFError:
        raise UserError(f"{path} is cut off after {count:,} whole records; copy or download it again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is corrupt after {count:,} records ({error})") from None
    check()


def fields(message: memoryview) -> list[tuple[int, memoryview]]:
    """A protobuf message's (field number, body) pairs. An Example has only length-delimited fields."""
    found, at, end = [], 0, len(message)
    while at < end:
        tag, length = message[at], 0
        for shift in range(0, 35, 7):  # a varint: 7 bits a byte, low ones first; the top bit means "more"
            at += 1
            length |= (message[at] & 127) << shift
            if message[at] < 128:
                break
        at += 1 + length
        if tag & 0x87 != 2 or at > end:
            raise ValueError("malformed protobuf")
        found.append((tag >> 3, message[at - length : at]))
    return found


def parse(payload: memoryview, schema: Schema) -> dict[str, np.ndarray]:
    """Raises ValueError unless the Example has every feature of the schema, of the right kind and size."""
    try:
        ((_, features),) = fields(payload)
        lists = {}
        for _, entry in fields(features):  # in an order that changes from record to record
            parts = dict(fields(entry))
            lists[bytes(parts[1])] = parts[2]
        arrays = {}
        for name, (dtype, shape) in schema.items():
            if name.encode() not in lists:
                raise ValueError(f"no feature {name!r}")
            ((kind, body),) = fields(lists[name.encode()])
            if kind != (1 if dtype is np.uint8 else 2):
                raise ValueError(f"{name!r} is of another type")
            # Each uint8 is a field of its own, 0a 01 VALUE: every third byte is a pixel.
            values = np.frombuffer(body, np.uint8)[2::3] if kind == 1 else np.frombuffer(fields(body)[0][1], "<f4")
            arrays[name] = values.reshape(shape)
        return arrays
    except LookupError:
        raise ValueError("malformed protobuf") from None


def examples(path: Path, schema: Schema, stop: int | None, block: int) -> Iterator[dict[str, np.ndarray]]:
    """The file's features, stacked `block` records at a time."""
    count = 0
    for payload in records(path, stop):
        if count % block == 0:
            arrays: dict[str, np.ndarray] = {
                name: np.empty((block, *shape), dtype) for name, (dtype, shape) in schema.items()
            }
        try:
            for name, values in parse(payload, schema).items():
                arrays[name][count % block] = values
        except ValueError as error:
            raise UserError(
                f"{path} is corrupt or holds another dataset: record {count:,} does not fit ({error})"
            ) from None
        count += 1
        if count % block == 0:
            yield arrays
    if count % block:
        yield {name: values[: count % block] for name, values in arrays.items()}
