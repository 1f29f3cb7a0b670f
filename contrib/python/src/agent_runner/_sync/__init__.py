"""The synchronous client. All but its module `system` is generated from package `_async`."""
