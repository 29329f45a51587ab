"""An MCP server with state. With a port, it serves HTTP."""

import io
import os
import sys

import PIL.Image
from mcp.server.mcpserver import Image, MCPServer

server, counts = MCPServer("counter", log_level="CRITICAL"), []


@server.tool()
def add(amount: int) -> int:
    """Add to the total, and give it."""
    counts.append(amount)
    return sum(counts)


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def crash() -> None:
    os._exit(1)


@server.tool()
def picture() -> Image:
    PIL.Image.new("RGB", (4, 4), "red").save(file := io.BytesIO(), "PNG")
    return Image(data=file.getvalue(), format="png")


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
