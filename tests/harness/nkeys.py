"""NATS keys, and the tokens that they sign."""

import base64
import binascii
import json
import time

from harness.certificates import openssl

KINDS = {"account": 0, "operator": 14, "user": 20}


def key_text(data):
    return base64.b32encode(data + binascii.crc_hqx(data, 0).to_bytes(2, "little")).decode().rstrip("=")


def token_text(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class NKey:
    def __init__(self, folder, kind):
        private = openssl("genpkey -algorithm ED25519 -outform DER")
        prefix = KINDS[kind]
        public = openssl("pkey -inform DER -pubout -outform DER", input=private)
        self.kind = kind
        self.public = key_text(bytes([prefix << 3]) + public[-32:])
        self.seed = key_text(bytes([0x90 | prefix >> 2, (prefix & 3) << 6]) + private[-32:])
        self.file = folder / self.public
        self.file.write_bytes(private)

    def sign_jwt(self, other, **claims):
        """A JWT for `other`, signed with this key."""
        header = {"typ": "JWT", "alg": "ed25519-nkey"}
        nats = {"version": 2, "type": other.kind, **claims}
        body = {"iat": int(time.time()), "iss": self.public, "sub": other.public, "nats": nats}
        signed = self.file.with_suffix(".text")
        signed.write_text(".".join(token_text(json.dumps(part).encode()) for part in (header, body)))
        signature = openssl("pkeyutl -sign -rawin -keyform DER -inkey", self.file, "-in", signed)
        return f"{signed.read_text()}.{token_text(signature)}"
