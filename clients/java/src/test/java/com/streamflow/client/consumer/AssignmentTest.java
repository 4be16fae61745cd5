package com.streamflow.client.consumer;

import static org.junit.jupiter.api.Assertions.*;

import com.streamflow.client.StreamFlowException.Kind;
import com.streamflow.client.internal.BatchBuilder;
import com.streamflow.client.internal.Reply;
import com.streamflow.common.model.Message;
import com.streamflow.common.model.TopicPartition;
import java.nio.ByteBuffer;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.zip.CRC32C;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class AssignmentTest {
  private static final TopicPartition PLACE = new TopicPartition("t", 0);

  private final Assignment assignment = new Assignment();

  /** Two records at the front of a batch that spans {@code span} offsets. */
  private static ByteBuffer batch(long baseOffset, int span) {
    BatchBuilder builder = new BatchBuilder(0);
    builder.add(0, null, new byte[1], List.of());
    builder.add(0, null, new byte[1], List.of());
    builder.seal(1, (short) 0, 0);
    ByteBuffer batch = builder.view().putLong(0, baseOffset).putInt(23, span - 1);
    CRC32C crc = new CRC32C();
    crc.update(batch.duplicate().position(21));
    return batch.putInt(17, (int) crc.getValue());
  }

  private void reply(ByteBuffer... batches) throws Exception {
    ByteBuffer reply = ByteBuffer.allocate(1_000).putShort((short) 0).putInt(1);
    reply.putInt(0).putShort((short) 0).putLong(100).putInt(batches.length * batches[0].limit());
    List.of(batches).forEach(reply::put);
    assignment.handleReply(new Reply(reply.flip()));
  }

  private List<Long> take(int count) throws Exception {
    return assignment.take(count).stream().map(Message::getOffset).toList();
  }

  @BeforeEach
  void fetchFromTheStart() {
    assignment.resume(PLACE, 0);
    assignment.startFetch(1_000);
  }

  @Test
  void gapsFromCompactionAreSkipped() throws Exception {
    reply(batch(0, 10), batch(20, 5));
    assertEquals(List.of(0L, 1L), take(2));
    assertEquals(10, assignment.position(PLACE));
    assertEquals(List.of(20L, 21L), take(9));
    assertEquals(Map.of(PLACE, 25L), assignment.committable());
  }

  @Test
  void damageIsReportedAfterTheRecordsBeforeItAndNothingIsSkipped() throws Exception {
    reply(batch(0, 2), batch(2, 2).put(67, (byte) 9), batch(4, 2));
    assertEquals(List.of(0L, 1L), take(9));
    assertEquals(
        Kind.DAMAGED, assertThrows(UnreadablePartitionException.class, () -> take(9)).kind());
    assertEquals(List.of(), take(9));
    assertEquals(Map.of(PLACE, 2L), assignment.committable());
  }

  @Test
  void aKeptPartitionMovesOnlyForAnotherMembersCommit() throws Exception {
    reply(batch(0, 2), batch(2, 2));
    take(3);
    assignment.seek(PLACE, 1);
    assignment.resume(PLACE, 3);
    assertEquals(1, assignment.position(PLACE));
    assignment.resume(PLACE, 50);
    assertEquals(50, assignment.position(PLACE));
  }

  @Test
  void aReplyForALostPartitionIsDropped() throws Exception {
    assignment.retain(Set.of());
    reply(batch(0, 2));
    assertEquals(List.of(), take(9));
  }
}
