"""Each case runs against both servers. docs/ingestion.md lists those in which they differ."""

import os
import tempfile
import time
import uuid
from pathlib import Path

import grpc
import pytest

import ingest
import restate
from ingest import Outcome, Stream, defaults, invocation, start

ORDERS = {"service": "orders", "handler": "handle"}
GO_AWAY, NOT_FOUND, BAD_REQUEST = "GO_AWAY", "NOT_FOUND", "BAD_REQUEST"


class Server:
    """The invocations of one cart keep their order in both servers."""

    def __init__(self, name, channel, calls):
        self.name, self.channel, self.calls = name, channel, calls
        self.id = str(uuid.uuid4())
        self.cart = {"service": "carts", "handler": "handle", "key": self.id}

    def pick(self, *, streamflow, restate):
        return streamflow if self.name == "streamflow" else restate

    def open(self, *requests):
        return Stream(self.channel).send(*requests)

    def run(self, *requests):
        return self.open(*requests).finish()

    def wait_for(self, value):
        """Returns the cart's calls, once one has that value."""
        for _ in range(600):
            calls = [call for call in self.calls() if call["key"] == self.id]
            if any(call["value"] == value for call in calls):
                return calls
            time.sleep(0.05)
        raise AssertionError(f"{value!r} never arrived: {calls}")

    def values(self):
        """All that has reached the cart."""
        assert self.run(start(**self.cart), invocation(0, "end")) == Outcome(0)
        return [call["value"] for call in self.wait_for("end")[:-1]]


@pytest.fixture(scope="module")
def reference():
    python = restate.install()
    with (
        tempfile.TemporaryDirectory(dir=Path(os.environ["STREAMFLOW_BINARY"]).parent) as directory,
        restate.running(python, Path(directory), "default-num-partitions = 4") as running,
    ):
        yield running


@pytest.fixture(params=["streamflow", "restate"])
def server(request):
    if request.param == "restate":
        reference = request.getfixturevalue("reference")
        port, calls = reference.ingress_port, reference.calls
    else:
        broker, stored = request.getfixturevalue("broker"), request.getfixturevalue("stored")
        broker.create_topic("orders", 3)
        broker.create_topic("carts", 3)
        port = broker.http_port

        def calls():
            return [
                {**record, "headers": {h["key"]: h["value"] for h in record["headers"]}}
                for record in stored("carts")
            ]

    with ingest.connect(port) as channel:
        yield Server(request.param, channel, calls)


def headers(size_bytes):
    return {"h": "x" * (size_bytes - 1)}


def refused(kind, offset=None):
    return Outcome(None, kind, offset)


def seventh(**fields):
    return [start(**ORDERS), invocation(7, **fields)]


# A name, the requests of a stream, and how it ends.
ALIKE = [
    ("only a start", [start()], Outcome(None)),
    ("gaps", [start(**ORDERS), *map(invocation, [0, 5, 9])], Outcome(9)),
    ("highest offset", [start(**ORDERS), invocation(2**64 - 1)], Outcome(2**64 - 1)),
    ("empty payload", seventh(payload=""), Outcome(7)),
    ("payload above the window", seventh(payload="x" * (3 << 20)), Outcome(7)),
    ("no defaults", [start(), invocation(7, **ORDERS)], Outcome(7)),
    ("later defaults", [start(), defaults(**ORDERS), invocation(7)], Outcome(7)),
    ("time in the past", seventh(invoke_time_ts_ms=1), Outcome(7)),
    ("nothing at all", [], refused(GO_AWAY)),
    ("no start", [invocation(7, **ORDERS)], refused(GO_AWAY)),
    ("defaults before the start", [defaults(**ORDERS), start()], refused(GO_AWAY)),
    ("second start", [start(), start()], refused(GO_AWAY)),
    ("empty request", [start(), ingest.messages.IngestionRequest()], refused(GO_AWAY)),
    ("deduplication without an id", [start(mode=1)], refused(GO_AWAY)),
    ("longest id", [start("p" * 256, **ORDERS), invocation(7)], Outcome(7)),
    ("overlong id", [start("p" * 257)], refused(GO_AWAY)),
    ("longest integration", [start(name="i" * 64)], Outcome(None)),
    ("overlong integration", [start(name="i" * 65)], refused(GO_AWAY)),
    ("unknown mode", [start("p", mode=9)], refused(BAD_REQUEST)),
    ("impossible service", seventh(service="no such"), refused(NOT_FOUND, 7)),
    ("empty service", seventh(service=""), refused(NOT_FOUND, 7)),
    ("impossible service in the start", [start(service="no such")], refused(NOT_FOUND)),
    ("impossible service in defaults", [start(), defaults(service="no such")], refused(NOT_FOUND)),
    ("largest headers", seventh(additional_headers=headers(2048)), Outcome(7)),
    ("oversized headers", seventh(additional_headers=headers(2049)), refused(BAD_REQUEST)),
    ("oversized default headers", [start(headers=headers(2049))], refused(BAD_REQUEST)),
    (
        "oversized merged headers",
        [
            start(**ORDERS, headers={"d": "x" * 1500}),
            invocation(7, additional_headers=headers(600)),
        ],
        refused(BAD_REQUEST),
    ),
    ("scope and limit key", seventh(scope="s" * 36, limit_key="a/b"), Outcome(7)),
    ("overlong scope", seventh(scope="s" * 37), refused(BAD_REQUEST, 7)),
    ("empty scope", seventh(scope=""), refused(BAD_REQUEST, 7)),
    ("scope with a space", seventh(scope="a b"), refused(BAD_REQUEST, 7)),
    ("limit key without a scope", seventh(limit_key="a"), refused(BAD_REQUEST, 7)),
    ("limit key of three parts", seventh(scope="s", limit_key="a/b/c"), refused(BAD_REQUEST, 7)),
]

# The same, with how it ends in StreamFlow and then in Restate.
UNLIKE = [
    ("no service", [start(), invocation(7, handler="handle")], Outcome(7), refused(BAD_REQUEST, 7)),
    ("no handler", [start(), invocation(7, service="orders")], Outcome(7), refused(BAD_REQUEST, 7)),
    ("unknown service", seventh(service="new"), Outcome(7), refused(NOT_FOUND, 7)),
    ("unknown handler", seventh(handler="new"), Outcome(7), refused(NOT_FOUND, 7)),
    ("key for a plain service", seventh(key="k"), Outcome(7), refused(BAD_REQUEST, 7)),
    ("no key for an object", seventh(service="carts"), Outcome(7), refused(BAD_REQUEST, 7)),
    ("empty idempotency key", seventh(idempotency_key=""), refused(BAD_REQUEST, 7), Outcome(7)),
    ("time past 2^63", seventh(invoke_time_ts_ms=2**63), refused(BAD_REQUEST, 7), Outcome(7)),
    (
        "payload above 10 MiB",
        seventh(payload="x" * (10 << 20)),
        refused(BAD_REQUEST, 7),
        Outcome(7),
    ),
]


def cases(table):
    return [pytest.param(*case, id=name) for name, *case in table]


@pytest.mark.parametrize(("requests", "outcome"), cases(ALIKE))
def test_streams_end_alike(server, requests, outcome):
    stream = server.open(*requests)
    assert stream.finish() == outcome, stream.message
    assert bool(stream.message) == bool(outcome.error)


@pytest.mark.parametrize(("requests", "ours", "theirs"), cases(UNLIKE))
def test_streams_end_differently_on_purpose(server, requests, ours, theirs):
    stream = server.open(*requests)
    assert stream.finish() == server.pick(streamflow=ours, restate=theirs), stream.message


@pytest.mark.parametrize(
    ("request_", "outcome"),
    [
        (invocation(5, "again"), Outcome(5, GO_AWAY)),
        (invocation(4), Outcome(5, GO_AWAY)),
        (start(), Outcome(5, GO_AWAY)),
        (invocation(6, limit_key="a"), Outcome(5, BAD_REQUEST, 6)),
        (invocation(6, service="no such"), Outcome(5, NOT_FOUND, 6)),
    ],
)
@pytest.mark.parametrize("mode", [0, 1])
def test_an_error_keeps_what_was_acknowledged_and_drops_the_rest(server, mode, request_, outcome):
    stream = server.open(start(server.id, mode, **server.cart), invocation(5)).acknowledged(5)
    assert stream.send(request_, invocation(8)).ended() == outcome
    assert server.values() == ["5"]


def test_only_streamflow_always_acknowledges_what_came_before_an_error(server):
    outcome = server.run(start(**server.cart), invocation(5), invocation(6, limit_key="a"))
    assert (outcome.error, outcome.offset) == (BAD_REQUEST, 6)
    assert outcome.committed in server.pick(streamflow=[5], restate=[5, None])
    assert server.values() in ([["5"]] if outcome.committed else [["5"], []])


def test_a_late_start_is_refused(server):
    assert server.open().ended() == refused(GO_AWAY)


def test_a_missing_service_is_not_found_without_automatic_creation(broker):
    broker.kill_and_restart("--auto-create-topics=false")
    with ingest.connect(broker.http_port) as channel:
        stream = Stream(channel).send(start(), invocation(7, **ORDERS))
        assert stream.finish() == refused(NOT_FOUND, 7)


def test_replays_are_acknowledged_and_dropped(server):
    begin = start(server.id, **server.cart)
    assert server.run(begin, *map(invocation, [0, 5, 9])) == Outcome(9)
    assert server.run(begin) == Outcome(None)
    assert server.run(begin, invocation(5)) == Outcome(5)
    assert server.run(begin, *map(invocation, [7, 9, 10])) == Outcome(10)
    assert server.run(start(server.id + "2", **server.cart), invocation(1)) == Outcome(1)
    assert server.values() == ["0", "5", "9", "10", "1"]


def test_an_id_alone_drops_nothing(server):
    for _ in range(2):
        assert server.run(start(server.id, mode=0, **server.cart), invocation(0)) == Outcome(0)
    assert server.values() == ["0", "0"]


def test_a_replay_to_another_target(server):
    assert server.run(start(server.id, **server.cart), invocation(1)) == Outcome(1)
    others = [invocation(n, key=f"{server.id}-{n}") for n in range(2, 40)]
    assert server.run(start(server.id, **server.cart), *others) == Outcome(39)
    assert server.run(start(server.id, **server.cart), *map(invocation, [2, 40])) == Outcome(40)
    assert server.values() == ["1", "40"]


def test_idempotency_keys_drop_repeats_across_producers(server):
    first = [invocation(0, "a", idempotency_key="a"), invocation(1, "again", idempotency_key="a")]
    assert server.run(start(server.id, **server.cart), *first) == Outcome(1)
    second = [invocation(0, "later", idempotency_key="a"), invocation(1, "b", idempotency_key="b")]
    assert server.run(start(**server.cart), *second) == Outcome(1)
    assert server.values() == ["a", "b"]


def test_an_idempotency_key_counts_only_for_its_target(server):
    elsewhere = [ORDERS, {**server.cart, "key": server.id + "2"}, server.cart]
    requests = [invocation(n, idempotency_key=server.id, **to) for n, to in enumerate(elsewhere)]
    assert server.run(start(), *requests) == Outcome(2)
    assert server.values() == ["2"]


def test_a_scheduled_invocation_is_acknowledged_at_once_and_blocks_nothing(server):
    due = time.time() + 2
    requests = [
        invocation(0, "never", invoke_time_ts_ms=int(due + 86_400) * 1000),
        invocation(1, "later", invoke_time_ts_ms=int(due * 1000) + 1),
        invocation(2, "now"),
    ]
    assert server.run(start(**server.cart), *requests) == Outcome(2)
    assert [call["value"] for call in server.wait_for("later")] == ["now", "later"]
    assert time.time() >= due


def test_headers_merge_and_defaults_are_replaced_whole(server):
    outcome = server.run(
        start(**server.cart, headers={"a": "default", "b": "default"}),
        invocation(0, additional_headers={"b": "own", "c": "own"}),
        defaults(**server.cart, headers={"d": "new"}),
        invocation(1),
    )
    assert outcome == Outcome(1)
    seen = [{k: v for k, v in c["headers"].items() if len(k) == 1} for c in server.wait_for("1")]
    assert seen == [{"a": "default", "b": "own", "c": "own"}, {"d": "new"}]


def test_every_byte_of_the_window_comes_back(server):
    stream = server.open(start(server.id, service="sink", handler="handle"))
    stream.send(*(invocation(n, "x" * 20_000) for n in range(300)))
    assert stream.acknowledged(299).finish() == Outcome(299)
    assert stream.credit_bytes == server.pick(streamflow=2 << 20, restate=128 << 10)


def test_only_streamflow_grants_a_window_before_the_first_invocation(server):
    stream = Stream(server.channel, timeout=1.5).send(start())
    with pytest.raises(grpc.RpcError):
        stream.ended()
    assert stream.credit_bytes == server.pick(streamflow=2 << 20, restate=32 << 10)


def test_only_streamflow_fences_an_older_stream(server):
    begin = start(server.id, **server.cart)
    older = server.open(begin, invocation(0)).acknowledged(0)
    assert server.run(begin, invocation(1)) == Outcome(1)
    outcome = older.send(invocation(2)).finish()
    assert outcome == server.pick(streamflow=Outcome(0, GO_AWAY), restate=Outcome(2))
    assert server.values() == server.pick(streamflow=["0", "1"], restate=["0", "1", "2"])


def test_only_streamflow_keeps_every_header(server):
    sent = {"host": "a", "idempotency-key": "b", "x-restate-mine": "c"}
    assert server.run(start(**server.cart), invocation(0, additional_headers=sent)) == Outcome(0)
    (call,) = server.wait_for("0")
    kept = {name: text for name, text in call["headers"].items() if text in sent.values()}
    ours = {"host": "a", "streamflow-user-idempotency-key": "b", "x-restate-mine": "c"}
    assert kept == server.pick(streamflow=ours, restate={})
