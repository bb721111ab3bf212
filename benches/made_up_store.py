"""An S3 server that makes its keys and bytes up, so that it can have any number of them."""

from __future__ import annotations

import asyncio
import bisect
import os
import re
import socket
from functools import partial
from multiprocessing import Process
from urllib.parse import parse_qs, urlsplit

MIB = 1 << 20
PAGE = 1000
FILLER = os.urandom(MIB - 16)


def content(offset: int) -> bytes:
    """The MiB of any object that starts at `offset`."""
    return b"%16d" % offset + FILLER


def head(status: int, length: int, headers: str = "") -> bytes:
    lines = f'HTTP/1.1 {status} OK\r\nContent-Length: {length}\r\nETag: "1"\r\n{headers}'
    return f"{lines}Last-Modified: Tue, 14 Nov 2023 22:13:20 GMT\r\n\r\n".encode()


def listing(shape: str, count: int, size: int, query: dict[str, list[str]]) -> bytes:
    folder, slash, start = query.get("prefix", [""])[0].rpartition("/")
    is_folders = shape == "tree" and not folder
    count = count if shape == "flat" else count // PAGE if is_folders else PAGE
    first = int(start or query.get("continuation-token", ["0"])[0]) if not start or start.isdigit() else count
    for key in query.get("start-after", []):
        first = bisect.bisect_right(range(count), key, key=lambda number: f"{folder}{slash}{number:08}")
    end = min(count, first + (1 if start else PAGE))
    entry = f"<Contents><Key>{folder}{slash}%08d</Key><Size>{size}</Size><ETag>1</ETag></Contents>"
    entry = "<CommonPrefixes><Prefix>%08d/</Prefix></CommonPrefixes>" if is_folders else entry
    body = f"<ListBucketResult><IsTruncated>{str(end < count and not start).lower()}</IsTruncated>"
    body += f"<NextContinuationToken>{end}</NextContinuationToken>"
    body += "".join(entry % number for number in range(first, end)) + "</ListBucketResult>"
    return head(200, len(body)) + body.encode()


async def answer(request: str, writer: asyncio.StreamWriter) -> None:
    """The bucket `flat-N-SIZE` has N keys of SIZE bytes, and `tree-N-SIZE` has them in folders of 1,000."""
    method, target, _ = request.split(" ", 2)
    url = urlsplit(target)
    shape, count, size = url.path.split("/")[1].split("-")
    if url.query:
        return writer.write(listing(shape, int(count), int(size), parse_qs(url.query)))
    wanted = re.search(r"\r\nrange: bytes=(\d+)-(\d+)", request)
    first, last = map(int, wanted.groups()) if wanted else (0, int(size) - 1)
    unsent = head(206 if wanted else 200, last + 1 - first, f"Content-Range: bytes {first}-{last}/{size}\r\n")
    for offset in range(first, last + 1, MIB) if method == "GET" else []:
        length = last + 1 - offset
        writer.write(unsent + (b"%16d" % offset + FILLER[:length])[:length])
        unsent = b""
        await writer.drain()
    writer.write(unsent)


async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    try:
        while not reader.at_eof():
            request = await reader.readuntil(b"\r\n\r\n")
            if delay:
                await asyncio.sleep(delay)
            await answer(request.decode(), writer)
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


def start(delay: float = 0) -> str:
    """Returns the URL of a server that ends with this process. Each answer takes `delay` seconds."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)

    async def serve() -> None:
        server = await asyncio.start_server(partial(converse, delay=delay), sock=listener, backlog=1024)
        await server.serve_forever()

    Process(target=lambda: asyncio.run(serve()), daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"
