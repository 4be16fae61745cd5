package com.streamflow.common.model;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Arrays;
import java.util.Objects;

/**
 * A named value that travels with a record. A record may repeat a name.
 *
 * @param name the header's name
 * @param value any bytes, or null; they are not copied
 */
public record Header(String name, byte[] value) {
  /** Refuses a null name. */
  public Header {
    Objects.requireNonNull(name, "name");
  }

  /** {@return a header whose value is text, in UTF-8} */
  public static Header of(String name, String value) {
    return new Header(name, value == null ? null : value.getBytes(UTF_8));
  }

  @Override
  public boolean equals(Object other) {
    return other instanceof Header that
        && name.equals(that.name)
        && Arrays.equals(value, that.value);
  }

  @Override
  public int hashCode() {
    return 31 * name.hashCode() + Arrays.hashCode(value);
  }

  @Override
  public String toString() {
    return name + "=" + (value == null ? null : new String(value, UTF_8));
  }
}
