package com.streamflow.client.internal;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.streamflow.client.ErrorCode;
import com.streamflow.client.StreamFlowException;
import com.streamflow.client.StreamFlowException.Kind;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;

/** Reads the fields of a reply's payload, in order. */
public final class Reply {
  /** One partition's offset, unless there is a failure. */
  public record Outcome(long offset, StreamFlowException failure) {}

  private final ByteBuffer rest;

  public Reply(ByteBuffer payload) {
    rest = payload;
  }

  public static StreamFlowException malformed(String what) {
    return new StreamFlowException(
        Kind.PROTOCOL, "the reply is not in StreamFlow's native protocol: " + what, null);
  }

  private ByteBuffer need(int bytes) throws StreamFlowException {
    if (bytes < 0 || rest.remaining() < bytes) {
      throw malformed("a field overruns its frame");
    }
    return rest;
  }

  public int int32() throws StreamFlowException {
    return need(4).getInt();
  }

  public long int64() throws StreamFlowException {
    return need(8).getLong();
  }

  /** Shares the reply's array. */
  public ByteBuffer bytes() throws StreamFlowException {
    int length = int32();
    ByteBuffer bytes = need(length).slice(rest.position(), length);
    rest.position(rest.position() + length);
    return bytes;
  }

  public String string() throws StreamFlowException {
    return UTF_8.decode(bytes()).toString();
  }

  /** Reads a status. Returns null for success. */
  public StreamFlowException status() throws StreamFlowException {
    int code = need(2).getShort();
    if (code == ErrorCode.NONE) {
      return null;
    }
    String message = string();
    return new StreamFlowException(code, message.isEmpty() ? "error code " + code : message);
  }

  /** Reads a status, and throws unless it is success. */
  public Reply check() throws StreamFlowException {
    StreamFlowException failure = status();
    if (failure != null) {
      throw failure;
    }
    return this;
  }

  /** Reads a whole reply to a request for {@code count} partitions. Its refusal is each one's. */
  public List<Outcome> outcomes(int count) throws StreamFlowException {
    StreamFlowException whole = status();
    if (whole == null && int32() != count) {
      throw malformed("it does not list what the request did");
    }
    List<Outcome> outcomes = new ArrayList<>(count);
    for (int index = 0; index < count; index++) {
      StreamFlowException failure = whole == null ? status() : whole;
      outcomes.add(new Outcome(whole == null ? int64() : -1, failure));
    }
    return outcomes;
  }

  /** Like {@link #outcomes}, but throws the first failure. */
  public long[] offsets(int count) throws StreamFlowException {
    List<Outcome> outcomes = outcomes(count);
    for (Outcome outcome : outcomes) {
      if (outcome.failure() != null) {
        throw outcome.failure();
      }
    }
    return outcomes.stream().mapToLong(Outcome::offset).toArray();
  }
}
