"""Takes a .kiln file apart and puts it together, without Kiln."""

import json
import struct

import xxhash


def split(content):
    """The manifest and the data, read as docs/format.md says."""
    magic, version, manifest_bytes, length = struct.unpack_from("<8sIIQ", content)
    assert (magic, version, length) == (b"\x89KILN\r\n\x1a", 1, len(content))
    return json.loads(content[24 : 24 + manifest_bytes]), content[
        -(-(24 + manifest_bytes) // 64) * 64 : -8
    ]


def join(manifest, data, version=1):
    text = manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode()
    padded = text + bytes(-(24 + len(text)) % 64)
    length = 24 + len(padded) + len(data) + 8
    body = struct.pack("<8sIIQ", b"\x89KILN\r\n\x1a", version, len(text), length) + padded + data
    blocks = (body[at : at + (4 << 20)] for at in range(0, len(body), 4 << 20))
    digests = b"".join(struct.pack("<Q", xxhash.xxh64_intdigest(block)) for block in blocks)
    return body + struct.pack("<Q", xxhash.xxh64_intdigest(digests))
