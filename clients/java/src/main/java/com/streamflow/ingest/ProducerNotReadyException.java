package com.streamflow.ingest;

/** The producer has no room for a record now, and has not taken it. Its offset stays free. */
public final class ProducerNotReadyException extends RuntimeException {
  private static final long serialVersionUID = 1;

  ProducerNotReadyException(String message) {
    super(message);
  }
}
