package com.streamflow.ingest;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.SECONDS;

import com.streamflow.client.internal.Time;
import com.streamflow.ingest.StreamProducer.Parts;
import io.grpc.ChannelCredentials;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.TlsChannelCredentials;
import io.grpc.netty.shaded.io.grpc.netty.NettyChannelBuilder;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.MultiThreadIoEventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.nio.NioIoHandler;
import io.grpc.netty.shaded.io.netty.channel.socket.nio.NioSocketChannel;
import io.grpc.netty.shaded.io.netty.util.concurrent.DefaultThreadFactory;
import java.net.URI;
import java.time.Duration;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Function;

/**
 * Makes producers for one broker. Any thread may use it. Each producer has a connection of its own,
 * and they share the client's one I/O thread, which is a daemon.
 */
public final class IntegrationClient implements AutoCloseable {
  private static final int PRODUCER_ID_BYTES_MAX = 256;
  private static final int INTEGRATION_BYTES_MAX = 64;
  private static final int KEEP_ALIVE_SECONDS = 20;

  private final Builder settings;
  private final EventLoopGroup loop =
      new MultiThreadIoEventLoopGroup(
          1, new DefaultThreadFactory("streamflow-ingest", true), NioIoHandler.newFactory());
  private final Set<StreamProducer> producers = ConcurrentHashMap.newKeySet();
  private boolean isClosed;

  private IntegrationClient(Builder settings) {
    this.settings = settings;
  }

  /** {@return a builder for the broker whose HTTP port is at {@code url}} */
  public static Builder builder(String url) {
    return new Builder(parse(url));
  }

  private static URI parse(String url) {
    URI uri = URI.create(url.strip());
    boolean isBare =
        uri.getHost() != null
            && uri.getPort() <= 65_535
            && uri.getUserInfo() == null
            && uri.getQuery() == null
            && uri.getPath().matches("/?");
    if (!isBare || !String.valueOf(uri.getScheme()).matches("(?i)https?")) {
      throw new IllegalArgumentException("the URL must be http://HOST:PORT or https://HOST:PORT");
    }
    return uri;
  }

  /** {@return empty defaults, for a new producer} */
  public InvocationMetadata newInvocationMetadata() {
    return InvocationMetadata.create();
  }

  /** {@return an at-least-once producer without defaults} */
  public Producer newProducer() {
    return newProducer(newInvocationMetadata());
  }

  /** {@return an at-least-once producer} It connects in the background. */
  public Producer newProducer(InvocationMetadata defaults) {
    return open("", defaults, StreamProducer.AtLeastOnce::new);
  }

  /** {@return an exactly-once producer without defaults} */
  public ExactlyOnceProducer newExactlyOnceProducer(String producerId) {
    return newExactlyOnceProducer(producerId, newInvocationMetadata());
  }

  /**
   * {@return an exactly-once producer} It connects in the background.
   *
   * @param producerId names one sequence of offsets, across restarts, in 1 to 256 bytes
   */
  public ExactlyOnceProducer newExactlyOnceProducer(
      String producerId, InvocationMetadata defaults) {
    checkLength("a producer id", producerId, PRODUCER_ID_BYTES_MAX);
    return open(producerId, defaults, StreamProducer.ExactlyOnce::new);
  }

  private static void checkLength(String name, String text, int bytesMax) {
    if (text.isEmpty() || text.getBytes(UTF_8).length > bytesMax) {
      throw new IllegalArgumentException(name + " must have 1 to " + bytesMax + " bytes");
    }
  }

  private synchronized <P extends StreamProducer> P open(
      String producerId, InvocationMetadata defaults, Function<Parts, P> kind) {
    if (isClosed) {
      throw new IllegalStateException("the client is closed");
    }
    var encoder = new Encoder(defaults);
    var outbox = new Outbox(settings.bufferBytesMax);
    byte[] start = encoder.start(producerId, settings.integration);
    var stream =
        new IngestStream(
            loop.next(), channel(), headers(producerId), start, outbox, settings.deliveryTimeout);
    P producer =
        kind.apply(new Parts(encoder, outbox, stream, settings.closeTimeout, producers::remove));
    producers.add(producer);
    stream.open();
    return producer;
  }

  private ManagedChannel channel() {
    URI url = settings.url;
    boolean isTls = url.getScheme().equalsIgnoreCase("https");
    ChannelCredentials credentials =
        isTls ? TlsChannelCredentials.create() : InsecureChannelCredentials.create();
    int port = url.getPort() >= 0 ? url.getPort() : isTls ? 443 : 80;
    return NettyChannelBuilder.forAddress(url.getHost(), port, credentials)
        .eventLoopGroup(loop)
        .channelType(NioSocketChannel.class)
        .directExecutor()
        // Its retries would keep a second copy of the records.
        .disableRetry()
        .keepAliveTime(KEEP_ALIVE_SECONDS, SECONDS)
        .keepAliveTimeout(KEEP_ALIVE_SECONDS, SECONDS)
        .build();
  }

  private Metadata headers(String producerId) {
    Metadata headers = new Metadata();
    if (producerId.isEmpty()) {
      // Keeps keyless records in one partition, and so in order, from one call to the next.
      headers.put(header("streamflow-affinity"), UUID.randomUUID().toString());
    }
    if (settings.authToken != null) {
      headers.put(header("authorization"), "Bearer " + settings.authToken);
    }
    return headers;
  }

  private static Metadata.Key<String> header(String name) {
    return Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER);
  }

  /**
   * Closes the producers that are still open, all within one close timeout.
   *
   * @throws IngestException if any of them is left with an unacknowledged record
   */
  @Override
  public synchronized void close() {
    isClosed = true;
    long deadlineNanos = Time.nowNanos() + Time.nanos(settings.closeTimeout);
    IngestException first = null;
    for (StreamProducer producer : producers) {
      try {
        producer.close(deadlineNanos);
      } catch (IngestException failure) {
        if (first == null) {
          first = failure;
        } else {
          first.addSuppressed(failure);
        }
      }
    }
    // The quiet second lets the connections finish closing.
    loop.shutdownGracefully(1, 5, SECONDS);
    if (first != null) {
      throw first;
    }
  }

  /** A client's settings. */
  public static final class Builder {
    private final URI url;
    private String integration = "streamflow-java/0.1.0";
    private String authToken;
    private long bufferBytesMax = 32 << 20;
    private Duration deliveryTimeout = Duration.ofMinutes(2);
    private Duration closeTimeout = Duration.ofSeconds(30);

    private Builder(URI url) {
      this.url = url;
    }

    /** Tells the broker which program this is. {@code name/version} has at most 64 bytes. */
    public Builder integration(String name, String version) {
      checkLength("an integration's name/version", name + "/" + version, INTEGRATION_BYTES_MAX);
      integration = name + "/" + version;
      return this;
    }

    /** Sends a bearer token with each call. */
    public Builder authToken(String token) {
      if (!token.strip().matches("\\p{Graph}+")) {
        throw new IllegalArgumentException("a token must be printable ASCII, without spaces");
      }
      authToken = token.strip();
      return this;
    }

    /** Limits the memory of each producer's unacknowledged records. The default is 32 MiB. */
    public Builder bufferBytesMax(long bytes) {
      if (bytes < 1) {
        throw new IllegalArgumentException("bufferBytesMax must be positive");
      }
      bufferBytesMax = bytes;
      return this;
    }

    /** Sets how long a producer with work to do goes on without progress. The default is 2 min. */
    public Builder deliveryTimeout(Duration timeout) {
      if (timeout.compareTo(Duration.ZERO) <= 0) {
        throw new IllegalArgumentException("deliveryTimeout must be positive");
      }
      deliveryTimeout = timeout;
      return this;
    }

    /** Sets how long closing waits for acknowledgements. The default is 30 s. */
    public Builder closeTimeout(Duration timeout) {
      Time.checkNotNegative("closeTimeout", timeout);
      closeTimeout = timeout;
      return this;
    }

    /** {@return a client, which later changes to this builder leave alone} */
    public IntegrationClient build() {
      Builder copy = new Builder(url);
      copy.integration = integration;
      copy.authToken = authToken;
      copy.bufferBytesMax = bufferBytesMax;
      copy.deliveryTimeout = deliveryTimeout;
      copy.closeTimeout = closeTimeout;
      return new IntegrationClient(copy);
    }
  }
}
