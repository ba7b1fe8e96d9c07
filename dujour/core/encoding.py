"""Determines the text encoding of a user's file."""

import codecs

import webencodings

# Python's "utf-16" codec reads the byte order from the BOM, and strips it.
_BOM_AWARE_ENCODINGS = {"utf-16le": "utf-16", "utf-16be": "utf-16"}


def detect_encoding(first_bytes: bytes, declared_encoding: str = "utf-8") -> str:
    """Return the encoding that a byte-order mark (BOM) in `first_bytes` indicates, or else `declared_encoding`.

    The content is not used to guess, because CP949 text is often also valid GBK or Latin-1.
    """
    fallback = webencodings.Encoding(declared_encoding, codecs.lookup(declared_encoding))
    _, detected_encoding = webencodings.decode(first_bytes[:3], fallback, "ignore")
    if declared_encoding == "utf-32":
        return declared_encoding
    return _BOM_AWARE_ENCODINGS.get(detected_encoding.name, detected_encoding.name)


def get_bom_stripping_encoding(encoding: str) -> str:
    """Return the variant of `encoding` that strips a leading byte-order mark."""
    return "utf-8-sig" if encoding == "utf-8" else encoding
