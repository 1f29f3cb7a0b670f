"""The asynchronous client. Package `_sync` is generated from this one, but for its module `system`."""
