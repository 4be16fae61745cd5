"""Two producers replay through repeated SIGKILLs, while their topics grow."""

import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import grpc

import ingest
from ingest import Outcome, Stream, invocation, start

TOPICS = ["a", "b", "c"]
KILL_COUNT = 10
FLAGS = "--cores", "2", "--memory", "256MiB"
INVOCATIONS_PER_LIFE_MAX = 6000
UNACKNOWLEDGED_MAX = 600
DELAY_MS_MAX = 1500


class Producer:
    """Every third invocation is shared: the other producer sends it too, with the same key."""

    def __init__(self, name):
        self.name = name
        self.sent = []
        self.acknowledged_count = 0
        self.random = random.Random(name)

    def invocation(self, offset):
        if offset == len(self.sent):
            is_shared = offset % 3 == 0
            value = f"shared {offset}" if is_shared else f"{self.name} {offset}"
            choices = random.Random(value)
            fields = {"service": choices.choice(TOPICS)}
            if choices.random() < 0.7:
                fields["key"] = str(choices.randrange(100))
            if is_shared:
                fields["idempotency_key"] = value
            if choices.random() < 0.1:
                now_ms = time.time_ns() // 1_000_000
                fields["invoke_time_ts_ms"] = now_ms + choices.randrange(DELAY_MS_MAX)
            self.sent.append(invocation(offset, value, **fields))
        return self.sent[offset]

    def send_until_killed(self, port, is_under_way):
        """Begins somewhat before the last acknowledgement, as after restoring a checkpoint."""
        known_count = self.acknowledged_count
        first = max(0, known_count - self.random.choice([0, 0, 1, 500]))
        with ingest.connect(port) as channel:
            stream = Stream(channel).send(start(self.name))
            try:
                for offset in range(first, first + INVOCATIONS_PER_LIFE_MAX):
                    stream.send(self.invocation(offset))
                    if offset - UNACKNOWLEDGED_MAX >= first:
                        stream.acknowledged(offset - UNACKNOWLEDGED_MAX)
                    if (stream.outcome.committed or 0) > known_count:
                        is_under_way.set()
                raise AssertionError(f"{stream.ended()}: {stream.message}")
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.UNAVAILABLE
            finally:
                is_under_way.set()
        self.acknowledged_count = max(known_count, (stream.outcome.committed or -1) + 1)

    def send_from(self, port, first):
        with ingest.connect(port) as channel:
            stream = Stream(channel).send(start(self.name), *self.sent[first:])
            assert stream.finish() == Outcome(len(self.sent) - 1), stream.message


def test_nothing_acknowledged_is_lost_and_nothing_is_stored_twice(broker, stored):
    chance, producers = random.Random(1), [Producer("p"), Producer("q")]
    broker.kill_and_restart(*FLAGS)
    for topic in TOPICS:
        broker.create_topic(topic, 2)

    unsure_count = 0
    with ThreadPoolExecutor() as pool:
        for life in range(KILL_COUNT):
            events = {producer: Event() for producer in producers}
            sending = [
                pool.submit(p.send_until_killed, broker.http_port, events[p]) for p in events
            ]
            assert all(event.wait(60) for event in events.values())
            time.sleep(chance.random() * 0.2)
            broker.kill_and_restart(*FLAGS)
            for outcome in sending:
                outcome.result()
            unsure_count += sum(len(p.sent) - p.acknowledged_count for p in producers)
            # What is replayed now goes to other partitions than it did before.
            broker.rest("PATCH", f"/topics/{TOPICS[life % 3]}", {"partitions": 3 + life})
    assert unsure_count > 0, "no kill came with invocations under way"

    def check():
        sent = [request.invocation for producer in producers for request in producer.sent]
        expected = Counter({(it.service, it.payload.decode()) for it in sent})
        for _ in range(30):
            records = [{**record, "topic": topic} for topic in TOPICS for record in stored(topic)]
            found = Counter((record["topic"], record["value"]) for record in records)
            assert not found - expected, "stored twice, or never sent"
            if found == expected:
                return records
            time.sleep(0.5)
        raise AssertionError(f"lost: {sorted(expected - found)[:20]}")

    # Only what was never acknowledged is sent again, so nothing can make up for a loss.
    for producer in producers:
        producer.send_from(
            broker.http_port, min(producer.acknowledged_count, len(producer.sent) - 1)
        )
    check()

    broker.kill_and_restart("--cores", "1")
    for producer in producers:
        producer.send_from(broker.http_port, 0)
    check_keyless_order(check(), producers)


def check_keyless_order(records, producers):
    """A producer's keyless records that are not scheduled stay in one partition, in order."""
    sent = {producer.name: producer.sent for producer in producers}
    sequences = defaultdict(list)
    for record in records:
        name, offset = record["value"].split()
        if name not in sent or record["key"] is not None:
            continue
        if not sent[name][int(offset)].invocation.HasField("invoke_time_ts_ms"):
            sequences[name, record["topic"], record["partition"]].append(int(offset))
    assert len(sequences) == len(producers) * len(TOPICS)
    for offsets in sequences.values():
        assert offsets == sorted(offsets)


def test_idempotency_keys_that_have_left_memory_outlive_a_kill(broker):
    # With this little memory, the first 56,000 keys go to disk.
    flags, count = ("--cores", "1", "--memory", "128MiB"), 60_000
    for offsets in range(count), range(0, count + 10, 10):
        broker.kill_and_restart(*flags)
        with ingest.connect(broker.http_port) as channel:
            stream = Stream(channel).send(start(service="t"))
            stream.send(*(invocation(n, idempotency_key=str(n)) for n in offsets))
            assert stream.finish() == Outcome(offsets[-1]), stream.message
    partitions = broker.rest("GET", "/topics/t")["partitions"]
    assert sum(partition["endOffset"] for partition in partitions) == count + 1
