package dlock.peer;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonDeserializer;
import dlock.peer.Protocol.Connect;
import dlock.peer.Protocol.Cycle;
import dlock.peer.Protocol.Header;
import dlock.peer.Protocol.Hold;
import dlock.peer.Protocol.Lock;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import org.redisson.api.RLock;

/** Answers the harness: a line of JSON in, a line of JSON out. */
public final class Worker {
  private static final Gson JSON =
      new GsonBuilder()
          .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
          .registerTypeHierarchyAdapter(
              Enum.class,
              (JsonDeserializer<Enum<?>>)
                  (json, type, context) -> Protocol.constant((Class<?>) type, json.getAsString()))
          .create();

  private Clients clients;
  private Cycles cycles;
  private Holds holds;
  private RLock lock;

  public static void main(String[] args) throws IOException, InterruptedException {
    Thread.setDefaultUncaughtExceptionHandler(
        (thread, error) -> {
          error.printStackTrace();
          Runtime.getRuntime().halt(1);
        });
    var worker = new Worker();
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = input.readLine()) != null; ) {
      worker.serve(line);
    }
    System.exit(0);
  }

  private void serve(String line) throws InterruptedException {
    switch (JSON.fromJson(line, Header.class).op()) {
      case CONNECT -> {
        clients = new Clients(JSON.fromJson(line, Connect.class));
        acknowledge();
      }
      case CYCLE -> {
        cycles = new Cycles(clients, JSON.fromJson(line, Cycle.class));
        acknowledge();
        reply(cycles.timeline());
      }
      case HOLD -> {
        holds = new Holds(clients, JSON.fromJson(line, Hold.class));
        reply(holds.heapGrowth());
      }
      // Redisson does not tell a holder of a loss, so only the server's count shows one.
      case COUNT_LOST -> reply(0);
      case LOCK -> {
        open(line).lock();
        acknowledge();
      }
      case TRY_LOCK -> reply(open(line).tryLock());
      case UNLOCK -> {
        lock.unlock();
        acknowledge();
      }
      case DISCONNECT -> {
        if (cycles != null) {
          cycles.stop();
        }
        clients.close();
        acknowledge();
      }
    }
  }

  private RLock open(String line) {
    lock = clients.get(0).getLock(JSON.fromJson(line, Lock.class).target().name());
    return lock;
  }

  private static void acknowledge() {
    reply(null);
  }

  private static void reply(Object value) {
    System.out.println(JSON.toJson(value));
  }
}
