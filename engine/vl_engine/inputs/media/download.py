"""Fetches an http(s) URL from an address that has been checked. A download holds no thread while it waits."""

import asyncio
import re
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import cache

import httpx

from vl_engine.config.input_settings import InputSettings
from vl_engine.errors import RequestError
from vl_engine.inputs.media.budget import ByteBudget
from vl_engine.inputs.media.guards import is_public, is_within_domains
from vl_engine.inputs.media.spilled import SpilledFile

MAX_REDIRECTS = 5
_BUFFER_BYTES = 2**20  # a larger file waits on disk until it is whole, so slow downloads take little memory
_LARGE_BYTES = 16 * 2**20  # a larger one stays there
_CONNECT_TIMEOUT_S = 4.0  # for an address that has others after it
# Some hosts refuse a client with no name. Media are compressed already, and an encoded body could expand without bound.
_HEADERS = {"User-Agent": "vl-serve", "Accept": "image/*, video/*, */*", "Accept-Encoding": "identity"}

# The system's resolver blocks and cannot be cancelled, so slow names get threads of their own.
_resolvers = ThreadPoolExecutor(256, "vl-resolve")
_tls = cache(httpx.create_ssl_context)


async def download(
    location: str, settings: InputSettings, budget: ByteBudget, param: str, private: bool
) -> bytes | SpilledFile:
    """The caller sets the deadline. `private` allows addresses that are not public."""
    try:
        url = httpx.URL(location)
        # The bare transport reads no proxy from the environment, follows no redirect and logs no URL.
        async with httpx.AsyncHTTPTransport(verify=await asyncio.to_thread(_tls)) as transport:
            for _ in range(MAX_REDIRECTS + 1):
                addresses = await _checked_addresses(url, settings, param, private)
                async with aclosing(await _get(transport, url, addresses)) as response:
                    if not response.has_redirect_location:
                        return await _read(response, budget, param)
                    url = url.join(response.headers["Location"])
    except RequestError:
        raise
    except (httpx.InvalidURL, ValueError):
        raise RequestError(f"{param} is not a valid URL, or redirects to one that is not.", param) from None
    except socket.gaierror:
        raise RequestError(f"{param} could not be fetched: its host name does not resolve.", param) from None
    except (httpx.HTTPError, OSError) as error:
        cause = "its certificate is not trusted" if _is_certificate_error(error) else "the connection failed"
        raise RequestError(f"{param} could not be fetched: {cause}.", param) from None
    raise RequestError(f"{param} redirects more than {MAX_REDIRECTS} times.", param)


def is_host_outage(error: Exception) -> bool:
    """Whether a download that failed may succeed later. It reads the message, which is all that a client gets."""
    causes = r"could not be fetched: (the connection failed|its server answered (5|408|429))|was not fetched in"
    return bool(re.search(causes, str(error)))


async def _checked_addresses(url: httpx.URL, settings: InputSettings, param: str, private: bool) -> list[str]:
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 80) < 2**16:
        raise httpx.InvalidURL("")
    domains = settings.allowed_media_domains
    if domains and not any(is_within_domains(host, domains) for host in (url.host, url.raw_host.decode())):
        raise RequestError(f"{param} leads to a host that is not in allowed_media_domains.", param)
    addresses = await asyncio.get_running_loop().run_in_executor(_resolvers, resolve, url.raw_host.decode())
    if not private and not all(map(is_public, addresses)):
        raise RequestError(
            f"{param} leads to an address that is not public. "
            "Send the file as a data URL, or have the operator set allow_private_media_urls.",
            param,
        )
    return addresses


def resolve(host: str) -> list[str]:
    return list(dict.fromkeys(str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)))


async def _get(transport: httpx.AsyncHTTPTransport, url: httpx.URL, addresses: list[str]) -> httpx.Response:
    """Connects by address, so that the name is not resolved again; the name goes in the Host header and to TLS."""
    address, *others = addresses
    request = httpx.Request(
        "GET",
        url.copy_with(host=address),
        # A connection is pooled by its address, and must not serve a second name that its certificate was not held to.
        headers={**_HEADERS, "Host": url.netloc.decode(), "Connection": "close"},
        extensions={
            "sni_hostname": url.raw_host.decode(),
            "timeout": {"connect": _CONNECT_TIMEOUT_S if others else None},
        },
    )
    if url.userinfo:
        request = next(httpx.BasicAuth(url.username, url.password).auth_flow(request))
    try:
        return await transport.handle_async_request(request)
    except (httpx.ConnectError, httpx.ConnectTimeout):
        if not others:
            raise
    return await _get(transport, url, others)


async def _read(response: httpx.Response, budget: ByteBudget, param: str) -> bytes | SpilledFile:
    if response.status_code != 200:
        raise RequestError(f"{param} could not be fetched: its server answered {response.status_code}.", param)
    if response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate", "br", "zstd"):
        raise RequestError(f"{param} came with a Content-Encoding. Serve the file as it is.", param)
    budget.check(int(response.headers.get("Content-Length", 0)), param)
    buffer, size, file = bytearray(), 0, None
    async for chunk in response.aiter_raw():
        budget.spend(len(chunk), param)
        size += len(chunk)
        buffer += chunk
        if len(buffer) > _BUFFER_BYTES:
            file = file or SpilledFile(b"")
            await asyncio.to_thread(file.append, buffer)
            buffer = bytearray()
    if file is None:
        return bytes(buffer)
    await asyncio.to_thread(file.append, buffer)
    return file if size > _LARGE_BYTES else await asyncio.to_thread(file.read)


def _is_certificate_error(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
