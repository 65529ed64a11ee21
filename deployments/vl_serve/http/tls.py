"""TLS for the port of `vl-serve serve`."""

import logging
import ssl
from pathlib import Path
from typing import NoReturn

from vl_engine.errors import StartupError
from vl_serve.settings import LaunchSettings

logger = logging.getLogger(__name__)

_VERIFY_MODES = {"none": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "required": ssl.CERT_REQUIRED}


def tls_context(launch: LaunchSettings) -> ssl.SSLContext | None:
    """None for plain HTTP. Raises StartupError if the settings or their files cannot work."""
    checks_clients = launch.ssl_cert_reqs != "none"
    if not launch.ssl_certfile:
        if checks_clients or any((launch.ssl_keyfile, launch.ssl_ca_certs, launch.ssl_ciphers)):
            raise StartupError("The other --ssl flags need --ssl-certfile. Without it the port would be plain HTTP.")
        return None
    if checks_clients and not launch.ssl_ca_certs:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, the authorities that sign clients' certificates.")
    context = _load(launch)
    if launch.enable_ssl_refresh:
        context.sni_callback = _CertificateRefresher(launch, context)
    return context


def _paths(launch: LaunchSettings) -> dict[str, Path]:
    named = {"certfile": launch.ssl_certfile, "keyfile": launch.ssl_keyfile, "ca-certs": launch.ssl_ca_certs}
    return {flag: Path(path).expanduser() for flag, path in named.items() if path}


def _load(launch: LaunchSettings) -> ssl.SSLContext:
    def no_password() -> NoReturn:  # OpenSSL would ask for it on the terminal
        raise StartupError("The TLS key is encrypted. Decrypt it with `openssl pkey -in KEY -out NEW`.")

    paths = _paths(launch)
    for flag, path in paths.items():
        try:
            path.open("rb").close()
        except OSError as error:
            raise StartupError(f"Cannot read --ssl-{flag} {path}: {error.strerror}.") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = _VERIFY_MODES[launch.ssl_cert_reqs]
    try:
        problem = "--ssl-certfile and --ssl-keyfile must hold a certificate and its own private key, in PEM"
        context.load_cert_chain(paths["certfile"], paths.get("keyfile"), no_password)
        if "ca-certs" in paths:
            problem = "--ssl-ca-certs must hold certificates, in PEM"
            context.load_verify_locations(paths["ca-certs"])
        if launch.ssl_ciphers:
            problem = "--ssl-ciphers must name a cipher that OpenSSL has"
            context.set_ciphers(launch.ssl_ciphers)
    except OSError as error:
        raise StartupError(f"{problem}: {error}") from None
    return context


class _CertificateRefresher:
    """Called at the start of each handshake. It loads the files again if they have changed."""

    def __init__(self, launch: LaunchSettings, context: ssl.SSLContext) -> None:
        self._launch, self._context = launch, context
        self._loaded = self._versions()

    def __call__(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        if (versions := self._versions()) != self._loaded:
            self._loaded = versions
            try:
                self._context = _load(self._launch)
            except StartupError as error:  # as when the certificate has been replaced, and its key not yet
                logger.warning("The last certificate stays in use. %s", error)
        connection.context = self._context

    def _versions(self) -> list[tuple[int, int]]:
        try:
            return [(stat.st_ino, stat.st_mtime_ns) for stat in map(Path.stat, _paths(self._launch).values())]
        except OSError:
            return []
