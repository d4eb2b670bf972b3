"""Stepping a world over a WebSocket, in SGLang's protocol. See docs/live.md."""
