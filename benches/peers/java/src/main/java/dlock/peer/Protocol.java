package dlock.peer;

import java.util.Arrays;
import java.util.List;

/** The requests of the harness. Its {@code protocol.rs} says what each field means. */
final class Protocol {
  private Protocol() {}

  enum Op { CONNECT, CYCLE, HOLD, COUNT_LOST, LOCK, TRY_LOCK, UNLOCK, DISCONNECT }

  enum Library { REDISSON, REDISSON_LEASED }

  enum Topology { SINGLE, REPLICA, CLUSTER }

  enum Primitive { MUTEX, FAIR_MUTEX, READ_WRITE, SEMAPHORE, REDISSON_LOCK }

  enum Naming { SHARED, PER_TASK, PER_CYCLE }

  enum Section { EMPTY, YIELD, STOCK }

  record Header(Op op) {}

  record Connect(
      Library library, Topology topology, List<String> addresses, int clients, Long leaseMs) {}

  record Target(Primitive primitive, String name, int permits) {
    Target child(int number) {
      return new Target(primitive, name + ":" + number, permits);
    }
  }

  record Cycle(
      Target target,
      Naming naming,
      int tasks,
      Integer writeEvery,
      Section section,
      String stockKey,
      long pauseUs,
      long durationMs) {}

  record Hold(Target target, int locks, int tasks) {}

  record Lock(Target target) {}

  /** The constant that is spelled {@code like-this} on the wire. */
  static Enum<?> constant(Class<?> type, String spelling) {
    return Arrays.stream(type.getEnumConstants())
        .map(constant -> (Enum<?>) constant)
        .filter(constant -> constant.name().equalsIgnoreCase(spelling.replace('-', '_')))
        .findFirst()
        .orElseThrow(() -> new IllegalArgumentException("unsupported: " + spelling));
  }
}
