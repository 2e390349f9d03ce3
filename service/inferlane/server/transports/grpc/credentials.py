"""TLS on the gRPC port."""

import grpc

from inferlane.server.transports.tls import Certificates, Tls


def credentials(tls: Tls) -> grpc.ServerCredentials:
    served = tls.current()

    def fetch() -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake. None keeps what it has."""
        nonlocal served
        earlier, served = served, tls.current()
        return None if served is earlier else _configuration(served)

    return grpc.dynamic_ssl_server_credentials(
        _configuration(served),
        fetch,  # type: ignore[arg-type]
        require_client_authentication=served.roots is not None,
    )


def _configuration(certificates: Certificates) -> grpc.ServerCertificateConfiguration:
    pairs = [(certificates.key, certificates.chain)]
    return grpc.ssl_server_certificate_configuration(pairs, certificates.roots)
