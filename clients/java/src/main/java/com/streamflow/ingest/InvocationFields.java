package com.streamflow.ingest;

import java.util.Collections;
import java.util.HashMap;
import java.util.Map;

/**
 * The fields that an {@link Invocation} can inherit from an {@link InvocationMetadata}. Each is
 * null until it is set, and setting null clears it.
 *
 * @param <T> what the setters return
 */
public abstract sealed class InvocationFields<T extends InvocationFields<T>>
    permits Invocation, InvocationMetadata {
  private String serviceName;
  private String handlerName;
  private String key;
  private String scope;
  private String limitKey;
  private String idempotencyKey;
  private Map<String, String> headers = Map.of();

  InvocationFields() {}

  abstract T self();

  /** Names the topic. With no name at all, the broker uses its default topic. */
  public T setServiceName(String serviceName) {
    this.serviceName = serviceName;
    return self();
  }

  /** Names the handler, which is stored in a header. */
  public T setHandlerName(String handlerName) {
    this.handlerName = handlerName;
    return self();
  }

  /** Sets the record's key, which picks its partition. */
  public T setKey(String key) {
    this.key = key;
    return self();
  }

  /** Sets the scope, which is stored in a header. */
  public T setScope(String scope) {
    this.scope = scope;
    return self();
  }

  /** Sets the limit key, which is stored in a header and needs a scope. */
  public T setLimitKey(String limitKey) {
    this.limitKey = limitKey;
    return self();
  }

  /**
   * Makes the broker drop later records that have this idempotency key and the same scope, service,
   * key and handler. See {@link InvocationMetadata} before making one a default.
   */
  public T setIdempotencyKey(String idempotencyKey) {
    this.idempotencyKey = idempotencyKey;
    return self();
  }

  /** Replaces the headers with a copy of these. No name or value may be null. */
  public T setHeaders(Map<String, String> headers) {
    this.headers = headers == null ? Map.of() : Map.copyOf(headers);
    return self();
  }

  /** Adds or replaces one header. Neither its name nor its value may be null. */
  public T putHeader(String name, String value) {
    if (name == null || value == null) {
      throw new NullPointerException("a header needs a name and a value");
    }
    if (!(headers instanceof HashMap)) {
      headers = new HashMap<>(headers);
    }
    headers.put(name, value);
    return self();
  }

  /** {@return the topic's name, or null} */
  public String getServiceName() {
    return serviceName;
  }

  /** {@return the handler's name, or null} */
  public String getHandlerName() {
    return handlerName;
  }

  /** {@return the record's key, or null} */
  public String getKey() {
    return key;
  }

  /** {@return the scope, or null} */
  public String getScope() {
    return scope;
  }

  /** {@return the limit key, or null} */
  public String getLimitKey() {
    return limitKey;
  }

  /** {@return the idempotency key, or null} */
  public String getIdempotencyKey() {
    return idempotencyKey;
  }

  /** {@return the headers, read-only} */
  public Map<String, String> getHeaders() {
    return Collections.unmodifiableMap(headers);
  }
}
