"""Ends every process of a command when one of them fails.

torchrun is not enough: it stops only its own machine's processes, and with a signal that training
defers. So each process listens, in threads, for how each of the others ends its command.

A script under torchrun can catch an error and go on only if every process had one. If its last
call to clefkit failed, it exits with 1 and skips the `atexit` handlers that were registered before
its first call, because NCCL's shutdown would wait for the other processes.
"""

import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from clefkit.distributed.group import ProcessLostError, collective_call, finishing_first
from clefkit.errors import ClefkitError, brief_cause

# A process that ends by itself in this time shows its own error, and removes its temporary files.
_SECONDS_OF_GRACE = 3
_MESSAGE_BYTES = 2048


class Watch:
    """Watches the other processes during one command. Each sends its error, or an empty message."""

    def __init__(self, group: Any, number: int) -> None:
        """`group` is a gloo group for this use alone, and `number` counts the commands."""
        self._group, self._number = group, number
        self._peers = [rank for rank in range(group.size()) if rank != group.rank()]
        self._heard: SimpleQueue[str] = SimpleQueue()
        self._sending: list[Any] = []  # gloo drops a message whose request is freed.
        self.failure = ""
        """How the command failed in this process, if it did."""

    @contextmanager
    def command(self) -> Iterator[None]:
        """Run a block, and wait until it has succeeded in all processes."""
        import torch

        try:
            with collective_call():
                listeners = [self._start_listening(peer) for peer in self._peers]
                # gloo sends a message only once its receiver listens.
                self._group.allreduce([torch.zeros(1, device="cpu")]).wait()
            yield
            self._tell("")
            for _ in self._peers:
                if failure := self._heard.get():
                    self.failure = failure
                    raise ProcessLostError(failure)
            with collective_call():
                for request in self._sending:
                    request.wait()
        except BaseException as error:
            if isinstance(error, ProcessLostError) and not self.failure:
                with suppress(Empty):  # The process that was lost may have said why.
                    self.failure = self._heard.get(timeout=1)
            is_others = bool(self.failure)
            self.failure = self.failure or f"Process {self._group.rank()} failed: {_cause(error)}."
            self._tell(self.failure)
            if is_others:
                raise ProcessLostError(self.failure) from None
            raise
        for listener in listeners:
            listener.join()

    def _tell(self, failure: str) -> None:
        import torch

        if self._sending:
            return
        padded = failure.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        message = torch.frombuffer(bytearray(padded), dtype=torch.uint8)
        for peer in self._peers:
            with suppress(RuntimeError):  # That process is gone, which its listener reports.
                self._sending.append(self._group.send([message], peer, self._number))

    def _start_listening(self, peer: int) -> threading.Thread:
        import torch

        message = torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8, device="cpu")
        request = self._group.recv([message], peer, self._number)
        listener = threading.Thread(target=self._listen, args=[peer, request, message], daemon=True)
        listener.start()
        return listener

    def _listen(self, peer: int, request: Any, message: Any) -> None:
        is_gone = False
        try:
            request.wait()
            failure = bytes(message.tolist()).decode(errors="replace").strip()
        except RuntimeError:  # The system closes the connections of a process that ends.
            failure, is_gone = f"Process {peer} has stopped. Its output may say why.", True
        self._heard.put(failure)
        if not failure:
            return
        time.sleep(_SECONDS_OF_GRACE)
        # If the command has failed in both, neither waits for the other, and a script may go on.
        if is_gone or not self.failure:
            with finishing_first():
                exit_now(
                    f"Error: {self.failure or failure} Finished steps are kept, so repeat the "
                    "command.\n"
                )


def _cause(error: BaseException) -> str:
    if isinstance(error, ClefkitError):
        return str(error).rstrip(".")
    name, text = type(error).__name__, brief_cause(error)
    return name if text == name else f"{name}: {text}"


def exit_now(message: str = "") -> NoReturn:
    """End this process as failed, without the teardown in which NCCL waits for the others."""
    try:
        for child in multiprocessing.active_children():
            child.terminate()
        os.write(2, message.encode(errors="replace"))
        sys.stderr.flush()
        sys.stdout.flush()
    finally:
        os._exit(1)
