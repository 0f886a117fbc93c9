"""A guild over HTTP: REST, chat completions, MCP, webhooks and the console."""
