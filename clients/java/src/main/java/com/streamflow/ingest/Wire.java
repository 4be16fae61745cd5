package com.streamflow.ingest;

import com.streamflow.ingest.IngestException.Kind;
import com.streamflow.ingest.proto.Error;
import com.streamflow.ingest.proto.IngestionResponse;
import io.grpc.Drainable;
import io.grpc.KnownLength;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;

/** The gRPC method, whose requests are encoded beforehand, and the meaning of its errors. */
final class Wire {
  static final MethodDescriptor<byte[], IngestionResponse> INGEST =
      MethodDescriptor.newBuilder(new Requests(), new Responses())
          .setType(MethodDescriptor.MethodType.BIDI_STREAMING)
          .setFullMethodName("dev.restate.ingress.ingestion.v1.IngestionSvc/Ingest")
          .build();

  private Wire() {}

  static IngestException exception(Error error) {
    Kind kind =
        switch (error.getKind()) {
          case ERROR_KIND_BAD_REQUEST -> Kind.BAD_REQUEST;
          case ERROR_KIND_NOT_FOUND -> Kind.NOT_FOUND;
          case ERROR_KIND_GO_AWAY -> Kind.GO_AWAY;
          case ERROR_KIND_SHUTTING_DOWN -> Kind.SHUTTING_DOWN;
          case ERROR_KIND_UNKNOWN, UNRECOGNIZED -> Kind.UNKNOWN;
        };
    long offset =
        error.hasInvocationOffset() ? error.getInvocationOffset() : IngestException.NO_OFFSET;
    String place = error.hasInvocationOffset() ? " at offset " + offset : "";
    return new IngestException(kind, offset, kind + place + ": " + error.getMessage(), null);
  }

  static boolean isRetriable(IngestException error) {
    return error.kind() == Kind.SHUTTING_DOWN || error.kind() == Kind.UNKNOWN;
  }

  static boolean isRetriable(Status status) {
    return switch (status.getCode()) {
      case OK, UNAVAILABLE, CANCELLED, ABORTED, DEADLINE_EXCEEDED, INTERNAL, UNKNOWN -> true;
      default -> false;
    };
  }

  /** Without these interfaces gRPC copies each message through a buffer of its own. */
  private static final class Bytes extends ByteArrayInputStream implements Drainable, KnownLength {
    Bytes(byte[] bytes) {
      super(bytes);
    }

    @Override
    public int drainTo(OutputStream target) throws IOException {
      return (int) transferTo(target);
    }
  }

  private static final class Requests implements MethodDescriptor.Marshaller<byte[]> {
    @Override
    public InputStream stream(byte[] request) {
      return new Bytes(request);
    }

    @Override
    public byte[] parse(InputStream stream) {
      try {
        return stream.readAllBytes();
      } catch (IOException unreadable) {
        throw Status.INTERNAL.withCause(unreadable).asRuntimeException();
      }
    }
  }

  private static final class Responses implements MethodDescriptor.Marshaller<IngestionResponse> {
    @Override
    public InputStream stream(IngestionResponse response) {
      return new Bytes(response.toByteArray());
    }

    @Override
    public IngestionResponse parse(InputStream stream) {
      try {
        return IngestionResponse.parseFrom(stream);
      } catch (IOException malformed) {
        throw Status.INTERNAL.withCause(malformed).asRuntimeException();
      }
    }
  }
}
