"""Throw-away authorities, and the certificates that they issue."""

import datetime
import ipaddress
import ssl
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Pair(NamedTuple):
    cert: Path
    key: Path


class Authority:
    def __init__(self, folder, name):
        self._folder, self._name = folder, name
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.file = self._write(name, self._key, x509.BasicConstraints(True, None)).cert

    def issue(self, name, password=None):
        """Good for a client, and for a server on 127.0.0.1."""
        names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        key = ec.generate_private_key(ec.SECP256R1())
        return self._write(f"{self._name}-{name}", key, names, password)

    def context(self, pair=None):
        """Of a client that trusts this authority alone."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.file)
        if pair:
            context.load_cert_chain(*pair)
        return context

    def _write(self, name, key, extension, password=None):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        subject, issuer = (x509.Name.from_rfc4514_string(f"CN={n}") for n in (name, self._name))
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        certificate = builder.add_extension(extension, False).sign(self._key, hashes.SHA256())
        pair = Pair(self._folder / f"{name}.crt", self._folder / f"{name}.key")
        pem, secrecy = serialization.Encoding.PEM, serialization.NoEncryption()
        if password:
            secrecy = serialization.BestAvailableEncryption(password)
        pair.cert.write_bytes(certificate.public_bytes(pem))
        pair.key.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, secrecy))
        return pair
