package com.streamflow.client.internal;

import com.streamflow.client.StreamFlowException;
import com.streamflow.client.StreamFlowException.Kind;
import java.io.Closeable;
import java.io.EOFException;
import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.SocketTimeoutException;
import java.net.StandardSocketOptions;
import java.nio.ByteBuffer;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.SocketChannel;
import java.time.Duration;
import java.util.ArrayDeque;

/**
 * One socket with any number of requests in flight. It writes and reads together, so neither side
 * can block the other. Only {@link #wakeUp} may be called from a second thread.
 */
public final class Connection implements AutoCloseable {
  /** A broker that owes a reply and is silent for this long counts as lost. */
  public static final Duration SILENCE_MAX = Duration.ofSeconds(40);

  private static final long OPEN_NANOS_MAX = Duration.ofSeconds(10).toNanos();
  private static final int REPLY_BYTES_MAX = 64 << 20;

  /** The JDK copies all of a heap buffer for each attempt, however little the socket takes. */
  private static final int TRANSFER_BYTES_MAX = 256 << 10;

  private final Address address;
  private final ArrayDeque<ByteBuffer> unwritten = new ArrayDeque<>();
  private final ArrayDeque<Short> owedKeys = new ArrayDeque<>();
  private final ByteBuffer header = ByteBuffer.allocate(8);
  private SocketChannel channel;
  private Selector selector;
  private SelectionKey registration;

  /** Null until the header has been read. */
  private ByteBuffer payload;

  private long silenceNanosMax;
  private long progressAtNanos;

  private Connection(Address address) {
    this.address = address;
  }

  /** Connects and greets the broker, in one attempt. */
  public static Connection open(Address address, Duration silenceMax)
      throws StreamFlowException, InterruptedException {
    Connection connection = new Connection(address);
    boolean opened = false;
    try {
      connection.silenceNanosMax = Math.min(OPEN_NANOS_MAX, Time.nanos(silenceMax));
      connection.connect();
      connection.call(new Request(Request.HELLO).string("streamflow-java")).check();
      connection.silenceNanosMax = Time.nanos(silenceMax);
      opened = true;
      return connection;
    } catch (IOException cause) {
      throw connection.lost(cause);
    } finally {
      if (!opened) {
        connection.close();
      }
    }
  }

  private void connect() throws IOException, InterruptedException {
    selector = Selector.open();
    channel = SocketChannel.open();
    channel.configureBlocking(false);
    channel.setOption(StandardSocketOptions.TCP_NODELAY, true);
    registration = channel.register(selector, 0);
    channel.connect(new InetSocketAddress(InetAddress.getByName(address.host()), address.port()));
    progressAtNanos = Time.nowNanos();
    while (!channel.finishConnect()) {
      checkSilence();
      await(SelectionKey.OP_CONNECT, silenceNanosMax);
    }
  }

  private StreamFlowException lost(IOException cause) {
    return new StreamFlowException(
        Kind.CONNECTION, "no connection to a broker at " + address, cause);
  }

  /** Sends as much as the socket takes now. {@link #receive} sends the rest. */
  public void send(Request request) throws StreamFlowException {
    if (owedKeys.isEmpty()) {
      progressAtNanos = Time.nowNanos();
    }
    owedKeys.add(request.key());
    unwritten.add(request.frame());
    try {
      write();
    } catch (IOException cause) {
      throw lost(cause);
    }
  }

  /** Sends the only request in flight, and waits for its reply. */
  public Reply call(Request request) throws StreamFlowException, InterruptedException {
    send(request);
    Reply reply = null;
    while (reply == null) {
      reply = receive(silenceNanosMax);
    }
    return reply;
  }

  /** The next reply, or null if it is not whole after one wait of up to {@code waitNanos}. */
  public Reply receive(long waitNanos) throws StreamFlowException, InterruptedException {
    try {
      await(SelectionKey.OP_READ | (unwritten.isEmpty() ? 0 : SelectionKey.OP_WRITE), waitNanos);
      write();
      Reply reply = read();
      if (!owedKeys.isEmpty()) {
        checkSilence();
      }
      return reply;
    } catch (IOException cause) {
      throw lost(cause);
    }
  }

  /** Ends the present wait in {@link #receive}, or else the next. */
  public void wakeUp() {
    selector.wakeup();
  }

  private void await(int operations, long waitNanos) throws IOException, InterruptedException {
    if (waitNanos > 0) {
      registration.interestOps(operations);
      selector.select(ready -> {}, (waitNanos + 999_999) / 1_000_000);
    }
    if (Thread.interrupted()) {
      throw new InterruptedException();
    }
  }

  private void checkSilence() throws SocketTimeoutException {
    if (Time.nowNanos() - progressAtNanos >= silenceNanosMax) {
      throw new SocketTimeoutException("silent for " + silenceNanosMax / 1_000_000 + " ms");
    }
  }

  private void write() throws IOException {
    while (!unwritten.isEmpty() && transfer(unwritten.peek(), true)) {
      unwritten.remove();
    }
  }

  private Reply read() throws IOException, StreamFlowException {
    if (payload == null) {
      if (!transfer(header, false)) {
        return null;
      }
      int size = header.getInt(0);
      boolean isOwed = !owedKeys.isEmpty() && owedKeys.peek() == header.getShort(4);
      if (!isOwed || header.getShort(6) != Request.VERSION || size < 4 || size > REPLY_BYTES_MAX) {
        throw Reply.malformed("its header does not answer the request");
      }
      payload = ByteBuffer.allocate(size - 4);
    }
    if (!transfer(payload, false)) {
      return null;
    }
    Reply reply = new Reply(payload.flip());
    payload = null;
    header.clear();
    owedKeys.remove();
    return reply;
  }

  /** Writes or fills what it can of the buffer. Returns whether that was all. */
  private boolean transfer(ByteBuffer buffer, boolean isWrite) throws IOException {
    while (buffer.hasRemaining()) {
      ByteBuffer part =
          buffer.slice(buffer.position(), Math.min(buffer.remaining(), TRANSFER_BYTES_MAX));
      int count = isWrite ? channel.write(part) : channel.read(part);
      if (count < 0) {
        throw new EOFException("it closed the connection");
      }
      if (count == 0) {
        return false;
      }
      buffer.position(buffer.position() + count);
      progressAtNanos = Time.nowNanos();
    }
    return true;
  }

  @Override
  public void close() {
    for (Closeable resource : new Closeable[] {selector, channel}) {
      try {
        if (resource != null) {
          resource.close();
        }
      } catch (IOException ignored) {
        // Only replies tell what the broker has done, so a failed close changes no outcome.
      }
    }
  }
}
