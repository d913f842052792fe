"""Keys and certificates made by OpenSSL, in the common file formats."""

import subprocess

KEYS = {
    "PKCS#1": ("genrsa -traditional 2048", "BEGIN RSA PRIVATE KEY"),
    "SEC1": ("ecparam -genkey -name prime256v1", "BEGIN EC PRIVATE KEY"),
    "PKCS#8 RSA": ("genpkey -algorithm RSA", "BEGIN PRIVATE KEY"),
    "PKCS#8 P-384": ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384", "BEGIN PRIVATE KEY"),
    "PKCS#8 Ed25519": ("genpkey -algorithm ED25519", "BEGIN PRIVATE KEY"),
}


def openssl(words, *more, **options):
    command = ["openssl", *words.split(), *map(str, more)]
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


def make_pair(folder, name, kind="SEC1"):
    """A self-signed certificate for 127.0.0.1, and its key."""
    cert = folder / f"{name}.crt"
    key = folder / f"{name}.key"
    key.write_bytes(openssl(KEYS[kind][0]))
    assert KEYS[kind][1] in key.read_text()
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext keyUsage=digitalSignature,keyCertSign"
    cert.write_bytes(openssl(f"req -x509 -subj /CN={name} {extensions} -key", key))
    return cert, key


def make_signed_pair(folder, name, ca):
    """A certificate for 127.0.0.1 signed by `ca` (a certificate and key), and its key."""
    cert = folder / f"{name}.crt"
    key = folder / f"{name}.key"
    key.write_bytes(openssl(KEYS["SEC1"][0]))
    extensions = "-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    words = f"req -x509 -subj /CN={name} {extensions} -key"
    cert.write_bytes(openssl(words, key, "-CA", ca[0], "-CAkey", ca[1]))
    return cert, key
