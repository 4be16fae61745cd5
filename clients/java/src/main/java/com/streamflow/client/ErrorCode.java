package com.streamflow.client;

/** The broker's error codes. A newer broker may send one that is not named here. */
public final class ErrorCode {
  /** No refusal by the broker. */
  public static final int NONE = 0;

  /** The broker failed, or stored data is damaged. */
  public static final int UNKNOWN = 1;

  /** The offset is before the partition's start or after its end. */
  public static final int OFFSET_OUT_OF_RANGE = 2;

  /** The request, or a name or record in it, is malformed. */
  public static final int INVALID_MESSAGE = 3;

  /** There is no such topic or partition. */
  public static final int UNKNOWN_TOPIC_OR_PARTITION = 4;

  /** A record or batch is above its size limit. */
  public static final int INVALID_MESSAGE_SIZE = 5;

  /** The broker cannot serve this at the moment. */
  public static final int LEADER_NOT_AVAILABLE = 6;

  /** Another node serves the partition. */
  public static final int NOT_LEADER_FOR_PARTITION = 7;

  /** The outcome is not known. */
  public static final int REQUEST_TIMED_OUT = 8;

  /** The group has no such member. */
  public static final int UNKNOWN_MEMBER = 9;

  /** The group has moved on, or the partition is another member's. */
  public static final int REJOIN_GROUP = 10;

  /** The client may not do this. */
  public static final int NOT_AUTHORIZED = 11;

  /** The disk is nearly full. */
  public static final int STORAGE_FULL = 12;

  /** The batch does not follow its producer's last. */
  public static final int OUT_OF_SEQUENCE = 13;

  private ErrorCode() {}
}
