package dlock.peer;

import java.util.Arrays;

/** One task's part of the timeline: when it asked, entered and left, turn after turn. */
final class Stamps {
  private long[] nanos = new long[48];
  private int size;

  /** Records the time, unless the run is over. */
  synchronized boolean markBefore(long start, long duration) {
    long now = System.nanoTime() - start;
    if (now >= duration) {
      return false;
    }
    if (size == nanos.length) {
      nanos = Arrays.copyOf(nanos, size * 2);
    }
    nanos[size++] = now;
    return true;
  }

  void mark(long start) {
    markBefore(start, Long.MAX_VALUE);
  }

  /** Everything recorded, once the task is outside its critical section. */
  synchronized long[] settled() throws InterruptedException {
    while (size % 3 == 2) {
      wait(1);
    }
    return Arrays.copyOf(nanos, size);
  }
}
