"""An MCP server built with the official SDK: on stdio, or on the port that it is given."""

import os
import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("sums", log_level="ERROR")


@server.tool()
def add(a: int, b: int) -> str:
    """Add two numbers."""
    return f"{a + b} from {os.getpid()}"


@server.tool()
def read_variable(name: str) -> str:
    """Read an environment variable."""
    return os.environ[name]


@server.tool()
def search(text: str) -> str:
    """Search the manual."""
    return f"a page on {text}"


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
