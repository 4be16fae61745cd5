package com.streamflow.client.internal;

import com.github.luben.zstd.RecyclingBufferPool;
import com.github.luben.zstd.ZstdInputStreamNoFinalizer;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.util.zip.GZIPInputStream;
import net.jpountz.lz4.LZ4FrameInputStream;
import org.xerial.snappy.SnappyCodec;
import org.xerial.snappy.SnappyInputStream;

/** Kafka's codecs. Each library has a class of its own, so that it is loaded only if needed. */
final class Compression {
  /** The broker accepts no batch that expands to more. */
  private static final int EXPANDED_BYTES_MAX = 64 << 20;

  private Compression() {}

  /** Expands records that were compressed with the codec of that number. */
  static ByteBuffer expand(int codec, ByteBuffer records) throws IOException {
    byte[] compressed = new byte[records.remaining()];
    records.get(compressed);
    try (InputStream input = open(codec, compressed)) {
      byte[] expanded = input.readNBytes(EXPANDED_BYTES_MAX + 1);
      checkSize(expanded.length);
      return ByteBuffer.wrap(expanded);
    }
  }

  private static InputStream open(int codec, byte[] compressed) throws IOException {
    return switch (codec) {
      case 1 -> new GZIPInputStream(new ByteArrayInputStream(compressed), 8 << 10);
      case 2 -> Snappy.open(compressed);
      case 3 -> Lz4.open(compressed);
      case 4 -> Zstd.open(compressed);
      default -> throw new IOException("its compression type " + codec + " is unknown");
    };
  }

  private static void checkSize(int sizeBytes) throws IOException {
    if (Integer.compareUnsigned(sizeBytes, EXPANDED_BYTES_MAX) > 0) {
      throw new IOException("it is larger than " + (EXPANDED_BYTES_MAX >> 20) + " MiB");
    }
  }

  private static final class Snappy {
    static InputStream open(byte[] compressed) throws IOException {
      // The stream takes a raw block too, but allocates whatever size that claims.
      if (!SnappyCodec.hasMagicHeaderPrefix(compressed)) {
        checkSize(org.xerial.snappy.Snappy.uncompressedLength(compressed));
      }
      return new SnappyInputStream(new ByteArrayInputStream(compressed));
    }
  }

  private static final class Lz4 {
    static InputStream open(byte[] compressed) throws IOException {
      return new LZ4FrameInputStream(new ByteArrayInputStream(compressed));
    }
  }

  private static final class Zstd {
    static InputStream open(byte[] compressed) throws IOException {
      return new ZstdInputStreamNoFinalizer(
          new ByteArrayInputStream(compressed), RecyclingBufferPool.INSTANCE);
    }
  }
}
