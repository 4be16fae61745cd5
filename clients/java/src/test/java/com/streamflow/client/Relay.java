package com.streamflow.client;

import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;

/** A network between a client and the test's broker that can be made to lose things. */
final class Relay implements AutoCloseable {
  /** Ends every connection at its next bytes. */
  volatile boolean isCut;

  /** Ends each connection in place of passing on replies beyond this many bytes. */
  volatile long replyBytesMax = Long.MAX_VALUE;

  private final ServerSocket listener = new ServerSocket(0, 50, InetAddress.getByName(Broker.HOST));

  Relay(int brokerPort) throws IOException {
    spawn(
        () -> {
          while (true) {
            Socket client = listener.accept();
            Socket broker = new Socket(Broker.HOST, brokerPort);
            spawn(() -> copy(client, broker, false));
            spawn(() -> copy(broker, client, true));
          }
        });
  }

  int port() {
    return listener.getLocalPort();
  }

  private void copy(Socket from, Socket to, boolean isReply) throws IOException {
    try (from;
        to) {
      to.setTcpNoDelay(true);
      byte[] buffer = new byte[65_536];
      long total = 0;
      for (int count; (count = from.getInputStream().read(buffer)) > 0; ) {
        total += count;
        if (isCut || (isReply && total > replyBytesMax)) {
          return;
        }
        to.getOutputStream().write(buffer, 0, count);
      }
    }
  }

  private interface Task {
    void run() throws IOException;
  }

  private static void spawn(Task task) {
    Thread thread =
        new Thread(
            () -> {
              try {
                task.run();
              } catch (IOException closed) {
                // Every task ends this way.
              }
            });
    thread.setDaemon(true);
    thread.start();
  }

  @Override
  public void close() throws IOException {
    listener.close();
  }
}
