package main

import (
	"context"
	"log"
	"math"
	"time"

	"github.com/go-redsync/redsync/v4"
	redsyncredis "github.com/go-redsync/redsync/v4/redis"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"
	"github.com/redis/rueidis/rueidislock"
)

type guard struct {
	release func()
	isHeld  func() bool
}

// locker waits until it holds the named lock.
type locker func(name lockName) guard

type client struct {
	lock  locker
	store *redis.Client
}

func connect(request connectRequest) []client {
	clients := make([]client, request.Clients)
	for i := range clients {
		clients[i].store = redis.NewClient(&redis.Options{Addr: request.Store})
		switch request.Library {
		case libraryRueidislock:
			clients[i].lock = connectRueidislock(request)
		case libraryRedsync:
			clients[i].lock = connectRedsync(request)
		default:
			log.Fatalf("unsupported library %q", request.Library)
		}
	}
	return clients
}

func connectRueidislock(request connectRequest) locker {
	locks, err := rueidislock.NewLocker(rueidislock.LockerOption{
		ClientOption: rueidis.ClientOption{InitAddress: request.Addresses[:1]},
		KeyValidity:  time.Duration(request.LeaseMs) * time.Millisecond,
		// Its README advises these two for one server of Redis 7.0.5 or later.
		KeyMajority:    1,
		NoLoopTracking: true,
		// With one key there is no next one to try, and an attempt that passes the default of
		// 20 ms on a busy machine would wait for a notice that never comes.
		TryNextAfter: time.Second,
	})
	check(err)
	return func(name lockName) guard {
		held, release, err := locks.WithContext(context.Background(), string(name))
		check(err)
		return guard{release: release, isHeld: func() bool { return held.Err() == nil }}
	}
}

func connectRedsync(request connectRequest) locker {
	locks := redsync.New(redsyncPools(request)...)
	// By default it gives up after 32 tries, where the other contenders go on waiting.
	options := []redsync.Option{redsync.WithTries(math.MaxInt)}
	if request.RetryMs > 0 {
		delay := time.Duration(request.RetryMs) * time.Millisecond
		options = append(options, redsync.WithRetryDelay(delay))
	}
	return func(name lockName) guard {
		mutex := locks.NewMutex(string(name), options...)
		check(mutex.Lock())
		return guard{
			// A hold won on a bare majority can fail to find one at release; the rest expires.
			release: func() { _, _ = mutex.Unlock() },
			isHeld:  func() bool { return time.Now().Before(mutex.Until()) },
		}
	}
}

func redsyncPools(request connectRequest) (pools []redsyncredis.Pool) {
	servers := request.Addresses[:1]
	switch request.Topology {
	case topologyCluster:
		cluster := redis.NewClusterClient(&redis.ClusterOptions{Addrs: request.Addresses})
		return append(pools, goredis.NewPool(cluster))
	case topologyQuorum:
		servers = request.Addresses
	}
	for _, address := range servers {
		pools = append(pools, goredis.NewPool(redis.NewClient(&redis.Options{Addr: address})))
	}
	return pools
}
