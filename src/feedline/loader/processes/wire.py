"""Objects over a socket. Arrays travel beside the pickle, and arrive in one block of memory with one system call."""

import io
import pickle
import socket
import struct
import sys
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import cloudpickle
import numpy as np

from feedline.storage.recycling import new_array

Message = list[memoryview | bytes]

_ALIGNMENT = 64
_HEADER = struct.Struct("<QQ")  # the number of buffers, and the size of all that follows


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor:
            try:  # its own way is to save a file in memory
                return torch.from_numpy, (value.contiguous().numpy(),)
            except (TypeError, RuntimeError):
                pass
        return super().reducer_override(value)


def pack(value: Any) -> Message:
    """Raises whatever pickling does, before anything is sent."""
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(pickled := io.BytesIO(), 5, buffer_callback=buffers.append).dump(value)
    views = [*(buffer.raw() for buffer in buffers), pickled.getbuffer()]
    sizes = np.array([len(view) for view in views], "<u8").tobytes()
    body: Message = []
    for view in filter(len, [memoryview(sizes), *views]):
        body += view, bytes(-len(view) % _ALIGNMENT)
    return [_HEADER.pack(len(views), sum(map(len, body))), *body]


def send(connection: socket.socket, parts: Message) -> None:
    for part in [b"".join(parts)] if sum(map(len, parts)) < 1 << 16 else parts:
        connection.sendall(part)


def receive(connection: socket.socket, while_waiting: Callable[[], None] = lambda: None) -> Any:
    """Raises EOFError if the other end has gone. `while_waiting` is called whenever the socket times out."""

    def filled(size: int) -> memoryview:
        whole = left = new_array((size,), np.uint8).data
        while left:
            try:
                if not (count := connection.recv_into(left, len(left), socket.MSG_WAITALL)):
                    raise EOFError
                left = left[count:]
            except BlockingIOError:
                while_waiting()
        return whole

    count, size = _HEADER.unpack(filled(_HEADER.size))
    body = filled(size)
    sizes = [8 * count, *np.frombuffer(body, "<u8", count).tolist()]
    starts = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    _, *buffers, pickled = (body[start : start + size] for start, size in zip(starts, sizes, strict=False))
    return pickle.loads(pickled, buffers=buffers)
