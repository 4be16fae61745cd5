"""Clients that keep running while the broker is killed."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from clients import wait_until

KEYS = 7
KILLS = 6


@pytest.mark.parametrize("client", ["java", "librdkafka", "franz-go"])
def test_an_idempotent_producer_leaves_no_gap_and_no_duplicate(broker, start, stored, client):
    broker.create_topic("t", 3)
    producer = start(client, "produce", {"enable.idempotence": "true"})
    done = Event()

    def feed():
        count = 0
        while not done.wait(0.002):
            numbers = range(count, count + 5)
            producer.send({"key": str(n % KEYS), "value": str(n), "headers": []} for n in numbers)
            count = numbers.stop
        return count

    def total():
        return broker.rest("GET", "/topics/t")["totalMessages"]

    with ThreadPoolExecutor() as threads:
        feeding = threads.submit(feed)
        try:
            for _ in range(KILLS):
                goal = total() + 500
                producer.wait_until(lambda goal=goal: total() >= goal)
                broker.kill_and_restart()
        except BaseException:
            producer.kill()
            raise
        finally:
            done.set()
    producer.finish()

    records = stored()
    for key in range(KEYS):
        values = [int(record["value"]) for record in records if record["key"] == str(key)]
        assert values == list(range(key, feeding.result(), KEYS))


def test_streams_counts_words_across_a_restart(broker, start, stored, tmp_path):
    broker.create_topic("t", 3)
    broker.create_topic("counts", 3)
    dice, expected = random.Random(1), Counter()

    def application(state):
        settings = {"application.id": "words", "commit.interval.ms": "200"}
        return start("java", "count-words", {**settings, "state.dir": str(tmp_path / state)})

    def count_more(streams):
        lines = [[f"word{dice.randrange(50)}" for _ in range(8)] for _ in range(300)]
        expected.update(word for line in lines for word in line)
        records = [{"key": line[0], "value": " ".join(line)} for line in lines]
        broker.rest("POST", "/topics/t/records", records)
        streams.wait_until(
            lambda: {each["key"]: int(each["value"]) for each in stored("counts")} == expected
        )
        # At least once: whatever is not committed may be counted again after a crash.
        wait_until(lambda: broker.rest("GET", "/consumer-groups/words")["lag"] == 0)

    streams = application("first")
    count_more(streams)
    broker.kill_and_restart()
    count_more(streams)
    streams.finish()
    # Without its files, it has to restore the counts from the changelog.
    count_more(application("second"))
