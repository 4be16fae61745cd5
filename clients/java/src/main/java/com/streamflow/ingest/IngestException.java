package com.streamflow.ingest;

import java.util.OptionalLong;

/**
 * Why a producer has stopped for good. Its acknowledged records are stored. The others may or may
 * not be, so send them again with a new producer.
 */
public final class IngestException extends RuntimeException {
  private static final long serialVersionUID = 1;
  static final long NO_OFFSET = -1;

  /** What went wrong, for a program to act on. */
  public enum Kind {
    /** The broker refused an invocation, or the defaults. */
    BAD_REQUEST,
    /** There is no such topic. */
    NOT_FOUND,
    /** A newer producer has the same id, or the broker saw the protocol broken. */
    GO_AWAY,
    /** The call ended with a gRPC status that another attempt cannot change. */
    REJECTED,
    /** Nothing was acknowledged in time. The cause is the last failure, if there was one. */
    TIMED_OUT,
    /** The broker is stopping. That is retried, so it is only seen as a cause. */
    SHUTTING_DOWN,
    /** The broker could not store a record. That is retried, so it is only seen as a cause. */
    UNKNOWN,
    /** The producer was closed first. */
    CLOSED
  }

  private final Kind kind;
  private final long offset;

  IngestException(Kind kind, long offset, String message, Throwable cause) {
    super(message, cause);
    this.kind = kind;
    this.offset = offset;
  }

  IngestException(Kind kind, String message, Throwable cause) {
    this(kind, NO_OFFSET, cause == null ? message : message + ": " + cause.getMessage(), cause);
  }

  /** A new instance, since try-with-resources cannot suppress an exception in itself. */
  IngestException prefixed(String prefix) {
    return new IngestException(kind, offset, prefix + getMessage(), getCause());
  }

  /** {@return what went wrong} */
  public Kind kind() {
    return kind;
  }

  /** {@return the offset of the invocation that the broker refused, if it named one} */
  public OptionalLong offset() {
    return offset == NO_OFFSET ? OptionalLong.empty() : OptionalLong.of(offset);
  }
}
