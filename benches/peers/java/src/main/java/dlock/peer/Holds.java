package dlock.peer;

import dlock.peer.Protocol.Hold;
import java.util.stream.IntStream;
import org.redisson.api.RLock;

/** Many locks, taken once and left to the watchdog. */
final class Holds {
  private final RLock[] locks;
  private final long heapBefore = liveHeap();

  Holds(Clients clients, Hold request) throws InterruptedException {
    locks = new RLock[request.locks()];
    var threads =
        IntStream.range(0, request.tasks())
            .mapToObj(task -> new Thread(() -> takeShare(clients, request, task)))
            .toList();
    threads.forEach(Thread::start);
    for (var thread : threads) {
      thread.join();
    }
  }

  long heapGrowth() {
    return Math.max(0, liveHeap() - heapBefore);
  }

  private void takeShare(Clients clients, Hold request, int task) {
    for (int index = task; index < locks.length; index += request.tasks()) {
      locks[index] = clients.get(0).getLock(request.target().child(index).name());
      locks[index].lock();
    }
  }

  private static long liveHeap() {
    System.gc();
    return Runtime.getRuntime().totalMemory() - Runtime.getRuntime().freeMemory();
  }
}
