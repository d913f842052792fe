"""Keys and certificates made by OpenSSL, in the common file formats."""

import base64
import os
import ssl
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


def issue(
    folder, name, issuer=None, extensions=None, *, days=90, subject=None, key=KEYS["SEC1"][0], signing=""
):
    """A certificate with exactly these extensions, or else of X.509 version 1, and its key. Without an
    `issuer` it is self-signed. `key` is the command that makes the key, and `signing` has further
    options for OpenSSL."""
    cert, key_file = folder / f"{name}.crt", folder / f"{name}.key"
    key_file.write_bytes(openssl(key))
    request = openssl(f"req -new -subj /CN={subject or name} -key", key_file)
    signer = ["-CA", issuer[0], "-CAkey", issuer[1]] if issuer else ["-key", key_file]
    command = "x509 -req"
    if extensions:
        (folder / "extensions").write_text(extensions.replace(" ", "\n"))
        signer += ["-extfile", folder / "extensions"]
    elif ssl.OPENSSL_VERSION_INFO >= (3, 2):
        command = f"req -x509v1 -config {os.devnull} -in /dev/stdin"
    cert.write_bytes(openssl(f"{command} -days {days} {signing}", *signer, input=request))
    assert (b"Version: 1" in openssl("x509 -noout -text -in", cert)) == (not extensions)
    return cert, key_file


def der(cert):
    return openssl("x509 -outform DER -in", cert)


def pem(label, content):
    return f"-----BEGIN {label}-----\n{base64.encodebytes(content).decode()}-----END {label}-----\n"


class Authority:
    """A CA that issues devices' certificates, and revokes them with `openssl ca`."""

    def __init__(self, folder, name, parent=None):
        self.folder = folder / name
        self.folder.mkdir()
        extensions = "basicConstraints=critical,CA:TRUE keyUsage=keyCertSign,cRLSign"
        self.pair = issue(self.folder, "ca", parent and parent.pair, extensions, subject=name)
        self.pem = self.pair[0].read_text()
        (self.folder / "index.txt").touch()
        (self.folder / "ca.conf").write_text(
            "[ca]\ndefault_ca = own\n[own]\ndatabase = index.txt\ncertificate = ca.crt\n"
            "private_key = ca.key\ndefault_md = sha256\ndefault_crl_days = 30\nunique_subject = no\n"
        )
        self._count = 0

    def issue(self, subject, extensions="extendedKeyUsage=clientAuth", **options):
        self._count += 1
        return issue(self.folder, f"device-{self._count}", self.pair, extensions, subject=subject, **options)

    def revoke(self, *pairs):
        """Returns the CRL with all that it has revoked."""
        for cert, _ in pairs:
            openssl("ca -config ca.conf -revoke", cert, cwd=self.folder)
        return openssl("ca -config ca.conf -gencrl", cwd=self.folder).decode()
