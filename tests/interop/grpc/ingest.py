"""A client of the ingestion service on grpcio. It reports what it gets, and repairs nothing."""

import queue
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import grpc

# grpcio compiles the file that it finds on this path.
sys.path.append(str(Path(__file__).resolve().parents[3] / "proto"))
messages: Any = grpc.protos("ingestion.proto")

SERVICE = "dev.restate.ingress.ingestion.v1.IngestionSvc"
FIRST_CREDIT_BYTES = 32 << 10


class Outcome(NamedTuple):
    """How a stream ended: the last acknowledgement, and any error's kind and offset."""

    committed: int | None
    error: str | None = None
    offset: int | None = None


def connect(port: int) -> grpc.Channel:
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(f"127.0.0.1:{port}", options)


def start(producer_id: str = "", mode: int | None = None, name: str = "", **defaults: Any) -> Any:
    """Unless `mode` says otherwise, a producer with an id deduplicates."""
    mode = int(bool(producer_id)) if mode is None else mode
    fields = {"producer_id": producer_id, "deduplication_mode": mode, "integration": name}
    return messages.IngestionRequest(start={**fields, "defaults": defaults})


def defaults(**fields: Any) -> Any:
    return messages.IngestionRequest(defaults=messages.IngestionDefaults(**fields))


def invocation(offset: int, payload: str | None = None, **fields: Any) -> Any:
    """Without a payload, it carries its offset."""
    value = str(offset if payload is None else payload).encode()
    return messages.IngestionRequest(invocation={"offset": offset, "payload": value, **fields})


class Stream:
    """A method that reads raises grpc.RpcError if the call ends with any status but OK."""

    def __init__(self, channel: grpc.Channel, timeout: float = 30, **options: Any) -> None:
        self.requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        method: Any = channel.stream_stream(f"/{SERVICE}/Ingest")
        self.call = method(iter(self.requests.get, None), timeout=timeout, **options)
        self.call.add_callback(lambda: self.requests.put(None))
        self.responses: Iterator[Any] = map(messages.IngestionResponse.FromString, self.call)
        self.credit_bytes = FIRST_CREDIT_BYTES
        self.outcome = Outcome(None)
        self.message = ""

    def send(self, *requests: Any) -> "Stream":
        """Waits for credit, and sends no more if the stream ends meanwhile."""
        for request in requests:
            while self.credit_bytes <= 0:
                if not self.receive():
                    return self
            self.credit_bytes -= request.invocation.ByteSize()
            self.requests.put(request.SerializeToString())
        return self

    def receive(self) -> bool:
        """Takes in one response, unless the stream has ended."""
        response = next(self.responses, None)
        if response is None:
            return False
        assert self.outcome.error is None, "an error must be the last response"
        self.credit_bytes += response.window_update.increment_bytes
        if response.HasField("last_committed"):
            assert response.last_committed >= (self.outcome.committed or 0)
            self.outcome = Outcome(response.last_committed)
        if response.HasField("error"):
            error = response.error
            kind = messages.ErrorKind.Name(error.kind).removeprefix("ERROR_KIND_")
            offset = error.invocation_offset if error.HasField("invocation_offset") else None
            self.outcome, self.message = (
                Outcome(self.outcome.committed, kind, offset),
                error.message,
            )
        return True

    def acknowledged(self, offset: int) -> "Stream":
        while self.outcome.committed is None or self.outcome.committed < offset:
            assert self.receive(), f"{self.outcome} before offset {offset}: {self.message}"
        return self

    def ended(self) -> Outcome:
        """Waits for the server to end the stream."""
        while self.receive():
            pass
        return self.outcome

    def finish(self) -> Outcome:
        self.requests.put(None)
        return self.ended()
