"""The gRPC layer, as grpcio and grpcurl use it."""

import base64
import json
import os
import signal
import subprocess

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from ingest import SERVICE, Outcome, Stream, invocation, start


def failure_of(call):
    with pytest.raises(grpc.RpcError) as failure:
        call()
    return failure.value.code()


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_invocations_become_records(channel, stored, compression):
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    values = ["é" * size for size in (0, 1, 1000, 100_000, 3_000_000)]
    stream = Stream(channel, compression=compression)
    stream.send(start("p", service="t", handler="h", key="k", headers={"a": "b"}))
    stream.send(*(invocation(n, value, traceparent=trace) for n, value in enumerate(values)))
    assert stream.finish() == Outcome(4)

    records = stored("t")
    assert [(record["key"], record["value"]) for record in records] == [("k", v) for v in values]
    headers = {header["key"]: header["value"] for header in records[0]["headers"]}
    assert headers == {"streamflow-handler": "h", "traceparent": trace, "a": "b"}


def test_streams_share_a_connection(channel, stored):
    streams = [Stream(channel).send(start(f"p{n}", service="t", key=str(n))) for n in range(20)]
    for offset in range(50):
        for stream in streams:
            stream.send(invocation(offset))
    assert [stream.finish() for stream in streams] == [Outcome(49)] * 20
    records = stored("t")
    for key in map(str, range(20)):
        assert [int(record["value"]) for record in records if record["key"] == key] == [*range(50)]


def test_health(channel):
    health = HealthStub(channel)
    for service in "", SERVICE:
        reply = health.Check(HealthCheckRequest(service=service), timeout=30)
        assert reply.status == HealthCheckResponse.SERVING
    unknown = HealthCheckRequest(service="other")
    assert failure_of(lambda: health.Check(unknown, timeout=30)) == grpc.StatusCode.NOT_FOUND


def test_refused_calls_leave_the_connection_working(channel):
    unknown = channel.unary_unary("/no.Such/Method")
    assert failure_of(lambda: unknown(b"", timeout=30)) == grpc.StatusCode.UNIMPLEMENTED
    for compression in grpc.Compression.NoCompression, grpc.Compression.Gzip:
        stream = Stream(channel, compression=compression)
        stream.send(start(), invocation(0, "x" * (12 << 20)))
        assert failure_of(stream.finish) == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert Stream(channel).send(start(), invocation(0)).finish() == Outcome(0)


@pytest.mark.parametrize("ending", ["deadline", "cancellation"])
def test_a_stream_that_is_cut_off_can_be_replayed(channel, stored, ending):
    begin = start("p", service="t")
    stream = Stream(channel, timeout=2).send(begin, invocation(0)).acknowledged(0)
    stream.send(invocation(1))
    if ending == "cancellation":
        stream.call.cancel()
    codes = {"deadline": grpc.StatusCode.DEADLINE_EXCEEDED}
    assert failure_of(stream.ended) == codes.get(ending, grpc.StatusCode.CANCELLED)
    assert Stream(channel).send(begin, *map(invocation, range(3))).finish() == Outcome(2)
    assert [record["value"] for record in stored("t")] == ["0", "1", "2"]


def test_a_stop_is_announced(broker, channel):
    watch = HealthStub(channel).Watch(HealthCheckRequest(), timeout=30)
    assert next(watch).status == HealthCheckResponse.SERVING
    stream = Stream(channel).send(start(), invocation(0)).acknowledged(0)
    broker.process.send_signal(signal.SIGTERM)
    assert stream.ended() == Outcome(0, "SHUTTING_DOWN")
    assert next(watch).status == HealthCheckResponse.NOT_SERVING
    assert broker.process.wait(30) == 0


@pytest.fixture
def grpcurl(broker):
    """It has no proto files, so all that it knows comes from reflection."""

    def grpcurl(*words, requests=()):
        data = ["-d", "\n".join(map(json.dumps, requests))] if requests else []
        address = f"127.0.0.1:{broker.http_port}"
        command = [os.environ["GRPCURL"], "-plaintext", *data, address, *words]
        return subprocess.check_output(command, text=True, timeout=60)

    return grpcurl


def test_grpcurl_lists_and_describes(grpcurl):
    services = grpcurl("list").split()
    assert {SERVICE, "grpc.health.v1.Health"} <= {*services}
    for service in services:
        assert f"{service} is a service" in grpcurl("describe", service)
    assert grpcurl("list", SERVICE).split() == [f"{SERVICE}.Ingest"]
    message = grpcurl("describe", "dev.restate.ingress.ingestion.v1.IngestionInvocation")
    assert "optional string idempotency_key = 7;" in message


def test_grpcurl_checks_health(grpcurl):
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}


def test_grpcurl_ingests(grpcurl, stored):
    begin = {"producerId": "p", "deduplicationMode": "OFFSET_BASED", "defaults": {"service": "t"}}
    hello = {"offset": 3, "key": "k", "payload": base64.b64encode(b"hello").decode()}
    for _ in range(2):
        output = grpcurl(f"{SERVICE}/Ingest", requests=[{"start": begin}, {"invocation": hello}])
        assert '"lastCommitted": "3"' in output and "error" not in output
    assert [(record["key"], record["value"]) for record in stored("t")] == [("k", "hello")]
