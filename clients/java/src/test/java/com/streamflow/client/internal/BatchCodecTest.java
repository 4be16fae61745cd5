package com.streamflow.client.internal;

import static org.junit.jupiter.api.Assertions.*;

import com.streamflow.client.StreamFlowException;
import com.streamflow.common.model.Header;
import com.streamflow.common.model.Message;
import com.streamflow.common.model.TopicPartition;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.ThrowingConsumer;

class BatchCodecTest {
  private static final TopicPartition PLACE = new TopicPartition("t", 0);

  private record Sample(List<Message> messages, ByteBuffer batch) {}

  private static void seeded(ThrowingConsumer<Random> property) {
    for (int seed = 0; seed < 1_000; seed++) {
      Random random = new Random(seed * 0x9e3779b97f4a7c15L);
      assertDoesNotThrow(() -> property.accept(random), "seed " + seed);
    }
  }

  private static byte[] field(Random random) {
    byte[] bytes = new byte[random.nextInt(1 << random.nextInt(15))];
    random.nextBytes(bytes);
    return random.nextInt(5) == 0 ? null : bytes;
  }

  private static Sample sample(Random random) {
    BatchBuilder builder = new BatchBuilder(random.nextInt(100));
    long baseOffset = random.nextLong(1L << 62);
    List<Message> messages = new ArrayList<>();
    for (int count = 1 + random.nextInt(1 << random.nextInt(8)); count > 0; count--) {
      List<Header> headers = new ArrayList<>();
      while (random.nextInt(3) == 0) {
        headers.add(new Header("é".repeat(random.nextInt(70)), field(random)));
      }
      long timestampMs = random.nextLong() >> random.nextInt(64);
      byte[] key = field(random);
      byte[] value = field(random);
      int before = builder.sizeBytes();
      int size = builder.add(timestampMs, key, value, headers);
      assertEquals(before + size, builder.sizeBytes());
      assertTrue(
          size <= BatchBuilder.FRAMING_BYTES_MAX + BatchBuilder.contentBytes(key, value, headers));
      messages.add(
          new Message(PLACE, baseOffset + messages.size(), timestampMs, key, value, headers));
    }
    builder.seal(7, (short) 0, 0);
    builder.seal(7, (short) 1, random.nextInt(1 << 30));
    return new Sample(messages, builder.view().putLong(BatchFormat.BASE_OFFSET, baseOffset));
  }

  @Test
  void recordsComeBackFromAnyOffset() {
    seeded(
        random -> {
          Sample sample = sample(random);
          List<Message> sent =
              sample.messages.subList(
                  random.nextInt(sample.messages.size()), sample.messages.size());
          StoredBatch batch = StoredBatch.split(sample.batch);
          List<Message> read = batch.messages(PLACE, sent.get(0).getOffset());
          assertFalse(sample.batch.hasRemaining());
          assertEquals(sent.get(0).getOffset() + sent.size(), batch.endOffset());
          assertEquals(sent.size(), read.size());
          for (int index = 0; index < sent.size(); index++) {
            assertEquals(sent.get(index).getOffset(), read.get(index).getOffset());
            assertEquals(sent.get(index).getTimestamp(), read.get(index).getTimestamp());
            assertArrayEquals(sent.get(index).getKeyBytes(), read.get(index).getKeyBytes());
            assertArrayEquals(sent.get(index).getValueBytes(), read.get(index).getValueBytes());
            assertEquals(sent.get(index).getHeaders(), read.get(index).getHeaders());
          }
        });
  }

  @Test
  void aFlippedBitOrAMissingEndIsNoticed() {
    seeded(
        random -> {
          ByteBuffer batch = sample(random).batch;
          ByteBuffer cut = batch.slice(0, random.nextInt(batch.limit()));
          assertThrows(StreamFlowException.class, () -> StoredBatch.split(cut));
          int at = random.nextInt(BatchFormat.MAGIC, batch.limit());
          batch.put(at, (byte) (batch.get(at) ^ (1 << random.nextInt(8))));
          assertThrows(StreamFlowException.class, () -> StoredBatch.split(batch));
        });
  }

  @Test
  void nonsenseUnderAGoodChecksumIsReadOrCalledDamaged() {
    seeded(
        random -> {
          ByteBuffer batch = sample(random).batch;
          for (int count = 0; count < 3; count++) {
            batch.put(
                random.nextInt(BatchFormat.ATTRIBUTES, Math.min(batch.limit(), 90)),
                (byte) random.nextInt());
          }
          batch.putInt(BatchFormat.CRC, BatchFormat.checksum(batch));
          try {
            StoredBatch.split(batch).messages(PLACE, 0);
          } catch (StreamFlowException failure) {
            assertEquals(StreamFlowException.Kind.DAMAGED, failure.kind());
          }
        });
  }
}
