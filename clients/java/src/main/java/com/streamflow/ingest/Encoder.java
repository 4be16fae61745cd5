package com.streamflow.ingest;

import com.google.protobuf.UnsafeByteOperations;
import com.streamflow.client.internal.Time;
import com.streamflow.ingest.proto.DeduplicationMode;
import com.streamflow.ingest.proto.IngestionDefaults;
import com.streamflow.ingest.proto.IngestionInvocation;
import com.streamflow.ingest.proto.IngestionRequest;
import com.streamflow.ingest.proto.IngestionStart;
import java.util.HashSet;
import java.util.Set;
import java.util.function.Consumer;

/** Turns one producer's invocations into bytes, resolving what the wire has no field for. */
final class Encoder {
  static final int INVOCATION_BYTES_MAX = 32 << 20;
  private static final int HEIRS_MAX = 100_000;

  /** {@code windowBytes} is what the request takes from the broker's window. */
  record Encoded(long offset, byte[] request, int windowBytes) {}

  /** What an idempotency key is unique within. */
  private record Target(String scope, String service, String key, String handler) {}

  private final IngestionDefaults defaults;
  private final String defaultIdempotencyKey;

  /** The targets that have had the default idempotency key. */
  private final Set<Target> heirs = new HashSet<>();

  Encoder(InvocationMetadata metadata) {
    var fields = IngestionDefaults.newBuilder().putAllHeaders(metadata.getHeaders());
    set(metadata.getScope(), fields::setScope);
    set(metadata.getLimitKey(), fields::setLimitKey);
    set(metadata.getServiceName(), fields::setService);
    set(metadata.getHandlerName(), fields::setHandler);
    set(metadata.getKey(), fields::setKey);
    defaults = fields.build();
    defaultIdempotencyKey = metadata.getIdempotencyKey();
  }

  private static void set(String value, Consumer<String> setter) {
    if (value != null) {
      setter.accept(value);
    }
  }

  /** An empty id turns deduplication off. */
  byte[] start(String producerId, String integration) {
    var mode = producerId.isEmpty() ? DeduplicationMode.DISABLED : DeduplicationMode.OFFSET_BASED;
    var start =
        IngestionStart.newBuilder()
            .setProducerId(producerId)
            .setIntegration(integration)
            .setDeduplicationMode(mode)
            .setDefaults(defaults);
    return IngestionRequest.newBuilder().setStart(start).build().toByteArray();
  }

  Encoded encode(long offset, Invocation invocation) {
    var fields =
        IngestionInvocation.newBuilder()
            .setOffset(offset)
            // The only copy is the one that toByteArray makes below.
            .setPayload(UnsafeByteOperations.unsafeWrap(invocation.getBody()));
    set(invocation.getScope(), fields::setScope);
    set(invocation.getLimitKey(), fields::setLimitKey);
    set(invocation.getServiceName(), fields::setService);
    set(invocation.getHandlerName(), fields::setHandler);
    set(invocation.getKey(), fields::setKey);
    set(idempotencyKey(invocation), fields::setIdempotencyKey);
    set(invocation.getTraceparent(), fields::setTraceparent);
    set(invocation.getTracestate(), fields::setTracestate);
    if (!invocation.getHeaders().isEmpty()) {
      fields.putAllAdditionalHeaders(invocation.getHeaders());
    }
    if (invocation.getInvokeTime() != null) {
      fields.setInvokeTimeTsMs(invocation.getInvokeTime().toEpochMilli());
    } else if (invocation.getDelay() != null) {
      long delayMs = Time.nanos(invocation.getDelay()) / 1_000_000;
      fields.setInvokeTimeTsMs(System.currentTimeMillis() + delayMs);
    }
    IngestionInvocation message = fields.build();
    int bytes = message.getSerializedSize();
    if (bytes < 0 || bytes > INVOCATION_BYTES_MAX) {
      throw new IllegalArgumentException(
          "an invocation has at most " + INVOCATION_BYTES_MAX + " bytes, and this has " + bytes);
    }
    var request = IngestionRequest.newBuilder().setInvocation(message).build();
    return new Encoded(offset, request.toByteArray(), bytes);
  }

  /** Notes that the producer took the invocation. One that it had no room for may come again. */
  void handleTaken(Invocation invocation) {
    if (inheritsKey(invocation)) {
      heirs.add(target(invocation));
    }
  }

  private boolean inheritsKey(Invocation invocation) {
    return defaultIdempotencyKey != null && invocation.getIdempotencyKey() == null;
  }

  private String idempotencyKey(Invocation invocation) {
    if (!inheritsKey(invocation)) {
      return invocation.getIdempotencyKey();
    }
    if (heirs.contains(target(invocation))) {
      throw new IllegalArgumentException(
          "the broker would drop this invocation, since an earlier one for the same "
              + target(invocation)
              + " had the default idempotency key: give it a key of its own");
    }
    if (heirs.size() == HEIRS_MAX) {
      throw new IllegalArgumentException(
          "at most " + HEIRS_MAX + " invocations can inherit a default idempotency key");
    }
    return defaultIdempotencyKey;
  }

  private Target target(Invocation invocation) {
    return new Target(
        or(invocation.getScope(), defaults.getScope()),
        or(invocation.getServiceName(), defaults.getService()),
        or(invocation.getKey(), defaults.getKey()),
        or(invocation.getHandlerName(), defaults.getHandler()));
  }

  private static String or(String own, String inherited) {
    return own == null ? inherited : own;
  }
}
