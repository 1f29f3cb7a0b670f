"""A bound on the output that an adapter keeps."""


class Tail:
    """The last `limit` bytes of all that has been added."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._data = bytearray()
        self.truncated = False

    def add(self, data: bytes) -> None:
        self._data += data
        if len(self._data) > self._limit:
            del self._data[: len(self._data) - self._limit]
            self.truncated = True

    def text(self) -> str:
        return self._data.decode(errors="replace")
