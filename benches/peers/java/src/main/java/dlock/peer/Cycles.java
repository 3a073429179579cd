package dlock.peer;

import dlock.peer.Protocol.Cycle;
import dlock.peer.Protocol.Naming;
import dlock.peer.Protocol.Section;
import dlock.peer.Protocol.Target;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import org.redisson.api.RBucket;
import org.redisson.api.RedissonClient;
import org.redisson.client.codec.LongCodec;

/** Threads that lock, work and unlock until the time is up. */
final class Cycles {
  private static final long DRAIN_NANOS = TimeUnit.SECONDS.toNanos(1);

  private final Cycle request;
  private final boolean leasesPermits;
  private final long duration;
  private final List<Thread> threads = new ArrayList<>();
  private final List<Stamps> stamps = new ArrayList<>();
  private final CountDownLatch started = new CountDownLatch(1);
  private final long start;
  private volatile boolean stopped;

  Cycles(Clients clients, Cycle request) {
    this.request = request;
    leasesPermits = clients.leasesPermits();
    duration = TimeUnit.MILLISECONDS.toNanos(request.durationMs());
    for (int task = 0; task < clients.size() * request.tasks(); task++) {
      spawn(clients.get(task % clients.size()), task);
    }
    start = System.nanoTime();
    started.countDown();
  }

  /** Waits for the end of the run. */
  List<long[]> timeline() throws InterruptedException {
    while (System.nanoTime() - start < duration) {
      TimeUnit.NANOSECONDS.sleep(start + duration - System.nanoTime());
    }
    var timeline = new ArrayList<long[]>();
    for (var task : stamps) {
      timeline.add(task.settled());
    }
    return timeline;
  }

  /** Ends the threads that still wait, so that they cost the next contender nothing. */
  void stop() throws InterruptedException {
    long deadline = System.nanoTime() + DRAIN_NANOS;
    for (var thread : threads) {
      TimeUnit.NANOSECONDS.timedJoin(thread, deadline - System.nanoTime());
    }
    stopped = true;
    threads.forEach(Thread::interrupt);
  }

  private void spawn(RedissonClient client, int task) {
    var own = new Stamps();
    var target = request.naming() == Naming.SHARED ? request.target() : request.target().child(task);
    var gate = Gate.open(client, target, leasesPermits);
    var thread =
        new Thread(
            () -> {
              try {
                started.await();
                takeTurns(client, target, gate, task, own);
              } catch (InterruptedException | RuntimeException error) {
                if (!stopped) {
                  throw new IllegalStateException(error);
                }
              }
            });
    stamps.add(own);
    threads.add(thread);
    thread.start();
  }

  private void takeTurns(RedissonClient client, Target target, Gate gate, int task, Stamps own)
      throws InterruptedException {
    RBucket<Long> stock = client.getBucket(request.stockKey(), LongCodec.INSTANCE);
    for (int turn = 0; own.markBefore(start, duration); turn++) {
      if (request.naming() == Naming.PER_CYCLE) {
        gate = Gate.open(client, target.child(turn), leasesPermits);
      }
      var leave =
          gate.enter(request.writeEvery() != null && (task + turn) % request.writeEvery() == 0);
      if (own.markBefore(start, duration)) {
        work(stock);
        own.mark(start);
      }
      leave.run();
    }
  }

  private void work(RBucket<Long> stock) throws InterruptedException {
    // Threads contend without a yield, and one would give the core away with the lock held.
    if (request.section() == Section.STOCK) {
      stock.set(stock.get() - 1);
    }
    TimeUnit.MICROSECONDS.sleep(request.pauseUs());
  }
}
