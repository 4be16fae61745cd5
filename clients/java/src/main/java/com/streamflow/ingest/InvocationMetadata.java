package com.streamflow.ingest;

/**
 * A producer's defaults, copied when it is made. An invocation's own fields win one by one, and its
 * headers are added to these.
 *
 * <p>A default idempotency key suits one event sent to many targets. The broker would keep only the
 * first record for each scope, service, key and handler, so a producer refuses to let a second one
 * inherit the key, rather than have it vanish.
 */
public final class InvocationMetadata extends InvocationFields<InvocationMetadata> {
  InvocationMetadata() {}

  /** {@return defaults with nothing set} */
  public static InvocationMetadata create() {
    return new InvocationMetadata();
  }

  @Override
  InvocationMetadata self() {
    return this;
  }
}
