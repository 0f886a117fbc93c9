"""Messages, routing, joins and state updates. Nothing here does I/O."""
