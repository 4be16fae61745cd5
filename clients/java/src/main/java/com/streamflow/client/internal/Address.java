package com.streamflow.client.internal;

import java.util.Objects;

/** Where a broker listens. The host is resolved anew for each connection. */
public record Address(String host, int port) {
  public Address {
    Objects.requireNonNull(host, "host");
    if (port < 1 || port > 65_535) {
      throw new IllegalArgumentException("the port must be from 1 to 65535, not " + port);
    }
  }

  @Override
  public String toString() {
    return host + ":" + port;
  }
}
