package dlock.peer;

import dlock.peer.Protocol.Connect;
import dlock.peer.Protocol.Library;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;
import org.redisson.Redisson;
import org.redisson.api.RedissonClient;
import org.redisson.config.Config;
import org.redisson.config.ReadMode;

/** Independent Redisson clients, with Redisson's default pools and threads. */
final class Clients {
  private final List<RedissonClient> clients;
  private final Library library;

  Clients(Connect request) {
    library = request.library();
    clients =
        Stream.generate(() -> Redisson.create(config(request))).limit(request.clients()).toList();
  }

  int size() {
    return clients.size();
  }

  RedissonClient get(int index) {
    return clients.get(index);
  }

  boolean leasesPermits() {
    return library == Library.REDISSON_LEASED;
  }

  void close() {
    clients.forEach(client -> client.shutdown(0, 2, TimeUnit.SECONDS));
  }

  private static Config config(Connect request) {
    var config = new Config();
    if (request.leaseMs() != null) {
      config.setLockWatchdogTimeout(request.leaseMs());
    }
    var urls = request.addresses().stream().map(at -> "redis://" + at).toArray(String[]::new);
    // Reads go to replicas by default, where the stock could be stale.
    switch (request.topology()) {
      case SINGLE -> config.useSingleServer().setAddress(urls[0]);
      case REPLICA ->
          config
              .useMasterSlaveServers()
              .setMasterAddress(urls[0])
              .addSlaveAddress(Arrays.copyOfRange(urls, 1, urls.length))
              .setReadMode(ReadMode.MASTER);
      case CLUSTER -> config.useClusterServers().addNodeAddress(urls).setReadMode(ReadMode.MASTER);
    }
    return config;
  }
}
