"""Admin clients, and Kafka's own commands."""

import json
import re

import pytest

from clients import CLIENTS, JAVA, output_of

GROUPS = "consumer.group.ConsumerGroupCommand"


@pytest.mark.parametrize("client", CLIENTS)
def test_admin_client(broker, start, old_group, client):
    admin = start(client, "admin")
    admin.finish()
    seen = dict(admin.events)
    assert seen.pop("state").upper() == "EMPTY"
    assert seen == {"partitions": 4, "retention": "3600000", "groups": ["old"], "committed": 3}
    assert broker.rest("GET", "/topics/t")["config"]["retention.ms"] == "7200000"
    assert broker.rest("GET", "/topics") == ["t"]
    assert broker.rest("GET", "/consumer-groups") == []


@pytest.fixture
def tool(broker):
    """Runs a class of kafka-tools, and returns its output with single spaces between words."""

    def tool(name, arguments):
        command = [*JAVA, f"org.apache.kafka.tools.{name}", *arguments.split()]
        return " ".join(output_of(*command, "--bootstrap-server", broker.bootstrap).split())

    return tool


def test_topics(broker, tool):
    create = "--create --topic t --partitions 2 --config cleanup.policy=compact"
    assert tool("TopicCommand", create) == "Created topic t."
    assert tool("TopicCommand", "--list --exclude-internal") == "t"
    tool("TopicCommand", "--alter --topic t --partitions 3")
    described = tool("TopicCommand", "--describe --topic t")
    assert "PartitionCount: 3 ReplicationFactor: 1 Configs: cleanup.policy=compact" in described
    assert "Partition: 2 Leader: 0 Replicas: 0 Isr: 0" in described
    tool("TopicCommand", "--delete --topic t")
    assert broker.rest("GET", "/topics") == []


def test_configs(broker, tool):
    broker.create_topic("t", 1)
    tool("ConfigCommand", "--alter --topic t --add-config retention.ms=5000,retention.bytes=9999")
    tool("ConfigCommand", "--alter --topic t --delete-config retention.bytes")
    described = tool("ConfigCommand", "--describe --topic t")
    assert re.findall(r"(\S+) sensitive", described) == ["retention.ms=5000"]
    assert " num.partitions=3 " in tool("ConfigCommand", "--describe --all --broker 0")


def test_consumer_groups(broker, tool, old_group):
    assert tool(GROUPS, "--list") == "old"
    assert "old old 0 3 5 2 - - -" in tool(GROUPS, "--describe --group old")
    reset = "--reset-offsets --group old --topic old --execute"
    tool(GROUPS, f"{reset} --to-datetime 2023-11-14T22:13:20.500Z")
    assert broker.rest("GET", "/consumer-groups/old")["offsets"][0]["committedOffset"] == 1

    broker.create_topic("t", 1)
    broker.rest("POST", "/consumer-groups/old/reset", {"to": "earliest", "topic": "t"})
    assert "old 0 Successful" in tool(GROUPS, "--delete-offsets --group old --topic old")
    assert [each["topic"] for each in broker.rest("GET", "/consumer-groups/old")["offsets"]] == [
        "t"
    ]
    assert "was successful" in tool(GROUPS, "--delete --group old")
    assert broker.rest("GET", "/consumer-groups") == []


def test_a_group_with_a_member(start, tool, old_group):
    member = start("franz-go", "consume", {"group.id": "old"}, topic="old")
    member.wait_until(member.held)
    assert "cooperative-sticky Stable 1" in tool(GROUPS, "--describe --group old --state")
    assert "/127.0.0.1 kgo 1" in tool(GROUPS, "--describe --group old --members")


def test_offsets_and_deleting_records(tool, old_group, tmp_path):
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"partitions": [{"topic": "old", "partition": 0, "offset": 2}]}))
    assert "old-0 low_watermark: 2" in tool("DeleteRecordsCommand", f"--offset-json-file {plan}")
    for time, offset in [("earliest", 2), ("latest", 5), (1_700_000_002_500, 3)]:
        assert tool("GetOffsetShell", f"--topic old --time {time}") == f"old:0:{offset}"


def test_log_dirs(broker, tool, old_group):
    report = tool("LogDirsCommand", "--describe")
    [directory] = json.loads(report[report.index("{") :])["brokers"][0]["logDirs"]
    sizes = {each["partition"]: each["size"] for each in directory["partitions"]}
    assert sizes == {"old-0": broker.rest("GET", "/topics/old")["totalBytes"]}


def test_the_cluster_id_outlives_a_restart(broker, tool):
    before = tool("ClusterTool", "cluster-id")
    assert re.fullmatch(r"Cluster ID: [\w-]{22}", before)
    broker.kill_and_restart()
    assert tool("ClusterTool", "cluster-id") == before
