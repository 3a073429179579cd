package dlock.peer;

import dlock.peer.Protocol.Target;
import java.util.concurrent.TimeUnit;
import org.redisson.api.RLock;
import org.redisson.api.RedissonClient;

/** Any of Redisson's primitives, as something to enter and to leave. */
interface Gate {
  long PERMIT_LEASE_SECONDS = 30;

  /** Waits for a turn, and returns the action that ends it. */
  Runnable enter(boolean writes) throws InterruptedException;

  static Gate open(RedissonClient client, Target target, boolean leasesPermits) {
    return switch (target.primitive()) {
      case MUTEX, REDISSON_LOCK -> of(client.getLock(target.name()));
      case FAIR_MUTEX -> of(client.getFairLock(target.name()));
      case READ_WRITE -> {
        var lock = client.getReadWriteLock(target.name());
        var write = of(lock.writeLock());
        var read = of(lock.readLock());
        yield writes -> (writes ? write : read).enter(writes);
      }
      case SEMAPHORE -> leasesPermits ? leasedPermits(client, target) : permits(client, target);
    };
  }

  private static Gate of(RLock lock) {
    return writes -> {
      lock.lockInterruptibly();
      return lock::unlock;
    };
  }

  private static Gate permits(RedissonClient client, Target target) {
    var semaphore = client.getSemaphore(target.name());
    semaphore.trySetPermits(target.permits());
    return writes -> {
      semaphore.acquire();
      return semaphore::release;
    };
  }

  private static Gate leasedPermits(RedissonClient client, Target target) {
    var semaphore = client.getPermitExpirableSemaphore(target.name());
    semaphore.trySetPermits(target.permits());
    return writes -> {
      var permit = semaphore.acquire(PERMIT_LEASE_SECONDS, TimeUnit.SECONDS);
      return () -> semaphore.release(permit);
    };
  }
}
