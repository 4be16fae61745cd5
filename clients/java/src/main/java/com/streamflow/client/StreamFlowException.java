package com.streamflow.client;

/**
 * Why a call or a delivery failed. A record that failed is not stored, and never will be, unless
 * the kind is {@link Kind#UNCONFIRMED}.
 */
public class StreamFlowException extends Exception {
  private static final long serialVersionUID = 1;

  /** What went wrong, for a program to act on. */
  public enum Kind {
    /** The broker could not be reached, closed the connection or fell silent. */
    CONNECTION,
    /** What came back is not the native protocol. */
    PROTOCOL,
    /** The request is not acceptable, and {@link StreamFlowException#code} says why. */
    REFUSED,
    /** The time allowed ran out. The cause is the last failure on the way, if there was one. */
    TIMED_OUT,
    /** The record was sent and may be stored, but no acknowledgement came. */
    UNCONFIRMED,
    /** A fetched batch failed its checks. */
    DAMAGED,
    /** The producer was closed, or its thread failed. */
    STOPPED
  }

  private final Kind kind;
  private final int code;

  /** Makes an exception with its cause's error code. The cause may be null. */
  public StreamFlowException(Kind kind, String message, Throwable cause) {
    super(cause == null ? message : message + ": " + describe(cause), cause);
    this.kind = kind;
    this.code = cause instanceof StreamFlowException inner ? inner.code : ErrorCode.NONE;
  }

  /** Makes a refusal, with one of the {@link ErrorCode}s. */
  public StreamFlowException(int code, String message) {
    super(message);
    this.kind = Kind.REFUSED;
    this.code = code;
  }

  private static String describe(Throwable cause) {
    return cause.getMessage() == null ? cause.toString() : cause.getMessage();
  }

  /** {@return what went wrong} */
  public Kind kind() {
    return kind;
  }

  /** {@return the {@link ErrorCode} of the refusal behind this, or {@link ErrorCode#NONE}} */
  public int code() {
    return code;
  }

  /** {@return whether the same request may succeed in a moment} The clients retry these. */
  public boolean isRetriable() {
    boolean passing =
        code == ErrorCode.LEADER_NOT_AVAILABLE
            || code == ErrorCode.NOT_LEADER_FOR_PARTITION
            || code == ErrorCode.REQUEST_TIMED_OUT;
    return kind == Kind.CONNECTION || (kind == Kind.REFUSED && passing);
  }
}
