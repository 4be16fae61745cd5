package com.streamflow.client;

import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertNotNull;

import com.streamflow.ingest.IntegrationClient;
import com.streamflow.ingest.proto.Error;
import com.streamflow.ingest.proto.ErrorKind;
import com.streamflow.ingest.proto.IngestionInvocation;
import com.streamflow.ingest.proto.IngestionRequest;
import com.streamflow.ingest.proto.IngestionResponse;
import com.streamflow.ingest.proto.IngestionStart;
import com.streamflow.ingest.proto.WindowUpdate;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Server;
import io.grpc.ServerCall;
import io.grpc.ServerServiceDefinition;
import io.grpc.Status;
import io.grpc.netty.shaded.io.grpc.netty.NettyServerBuilder;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.net.InetSocketAddress;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import org.junit.jupiter.api.extension.AfterEachCallback;
import org.junit.jupiter.api.extension.BeforeEachCallback;
import org.junit.jupiter.api.extension.ExtensionContext;

/** An ingestion service that says only what the test tells it to. */
final class ScriptedIngestServer implements BeforeEachCallback, AfterEachCallback {
  private static final String SERVICE = "dev.restate.ingress.ingestion.v1.IngestionSvc";

  final BlockingQueue<Call> calls = new LinkedBlockingQueue<>();
  private Server server;

  static final class Call extends ServerCall.Listener<byte[]> {
    final BlockingQueue<byte[]> requests = new LinkedBlockingQueue<>();
    private final ServerCall<byte[], byte[]> call;
    private final Metadata headers;
    IngestionStart start;

    Call(ServerCall<byte[], byte[]> call, Metadata headers) {
      this.call = call;
      this.headers = headers;
      call.sendHeaders(new Metadata());
      call.request(Integer.MAX_VALUE);
    }

    @Override
    public void onMessage(byte[] request) {
      requests.add(request);
    }

    String header(String name) {
      return headers.get(Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER));
    }

    IngestionInvocation next() throws Exception {
      return IngestionRequest.parseFrom(take(requests)).getInvocation();
    }

    void grant(int bytes) {
      var update = WindowUpdate.newBuilder().setIncrementBytes(bytes);
      reply(IngestionResponse.newBuilder().setWindowUpdate(update));
    }

    void acknowledge(long offset) {
      reply(IngestionResponse.newBuilder().setLastCommitted(offset));
    }

    void refuse(ErrorKind kind, long offset) {
      var error = Error.newBuilder().setKind(kind).setInvocationOffset(offset).setMessage("no");
      reply(IngestionResponse.newBuilder().setError(error));
      end(Status.OK);
    }

    void end(Status status) {
      call.close(status, new Metadata());
    }

    private void reply(IngestionResponse.Builder response) {
      call.sendMessage(response.build().toByteArray());
    }
  }

  private static final class Raw implements MethodDescriptor.Marshaller<byte[]> {
    @Override
    public InputStream stream(byte[] bytes) {
      return new ByteArrayInputStream(bytes);
    }

    @Override
    public byte[] parse(InputStream stream) {
      try {
        return stream.readAllBytes();
      } catch (IOException failure) {
        throw new UncheckedIOException(failure);
      }
    }
  }

  @Override
  public void beforeEach(ExtensionContext context) throws IOException {
    var method =
        MethodDescriptor.newBuilder(new Raw(), new Raw())
            .setType(MethodDescriptor.MethodType.BIDI_STREAMING)
            .setFullMethodName(SERVICE + "/Ingest")
            .build();
    var service =
        ServerServiceDefinition.builder(SERVICE)
            .addMethod(
                method,
                (call, headers) -> {
                  Call scripted = new Call(call, headers);
                  calls.add(scripted);
                  return scripted;
                });
    server =
        NettyServerBuilder.forAddress(new InetSocketAddress(Broker.HOST, 0))
            .addService(service.build())
            .build()
            .start();
  }

  @Override
  public void afterEach(ExtensionContext context) throws InterruptedException {
    server.shutdownNow().awaitTermination();
  }

  IntegrationClient.Builder client() {
    return IntegrationClient.builder("http://" + Broker.HOST + ":" + server.getPort());
  }

  /** The next call, once it has sent its start. */
  Call accept() throws Exception {
    Call call = take(calls);
    call.start = IngestionRequest.parseFrom(take(call.requests)).getStart();
    return call;
  }

  private static <T> T take(BlockingQueue<T> queue) throws InterruptedException {
    T next = queue.poll(30, SECONDS);
    assertNotNull(next, "the client sent nothing");
    return next;
  }
}
