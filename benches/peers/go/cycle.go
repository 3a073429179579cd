package main

import (
	"context"
	"math"
	"runtime"
	"sync"
	"time"
)

// stamps is one task's part of the timeline: when it asked, entered and left, turn after turn.
type stamps struct {
	mutex sync.Mutex
	times []time.Duration
}

// markBefore records the time, unless the run is over.
func (s *stamps) markBefore(start time.Time, duration time.Duration) bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	now := time.Since(start)
	if now < duration {
		s.times = append(s.times, now)
	}
	return now < duration
}

// settled returns everything recorded, once the task is outside its critical section.
func (s *stamps) settled() []time.Duration {
	for ; ; time.Sleep(time.Millisecond) {
		s.mutex.Lock()
		times := s.times
		s.mutex.Unlock()
		if len(times)%3 != 2 {
			return append([]time.Duration{}, times...)
		}
	}
}

// cycles are goroutines that lock, work and unlock until the time is up.
type cycles struct {
	request  cycleRequest
	start    time.Time
	duration time.Duration
	tasks    []stamps
}

func startCycles(clients []client, request cycleRequest) *cycles {
	run := &cycles{
		request:  request,
		start:    time.Now(),
		duration: time.Duration(request.DurationMs) * time.Millisecond,
		tasks:    make([]stamps, len(clients)*request.Tasks),
	}
	for task := range run.tasks {
		go run.takeTurns(clients[task%len(clients)], task)
	}
	return run
}

// timeline waits for the end of the run.
func (run *cycles) timeline() [][]time.Duration {
	time.Sleep(time.Until(run.start.Add(run.duration)))
	timeline := make([][]time.Duration, len(run.tasks))
	for task := range run.tasks {
		timeline[task] = run.tasks[task].settled()
	}
	return timeline
}

func (run *cycles) takeTurns(client client, task int) {
	own := &run.tasks[task]
	base := run.request.Target.Name
	if run.request.Naming != namingShared {
		base = base.child(task)
	}
	for turn := 0; own.markBefore(run.start, run.duration); turn++ {
		name := base
		if run.request.Naming == namingPerCycle {
			name = base.child(turn)
		}
		guard := client.lock(name)
		if own.markBefore(run.start, run.duration) {
			run.work(client)
			own.markBefore(run.start, math.MaxInt64)
		}
		guard.release()
	}
}

func (run *cycles) work(client client) {
	switch run.request.Section {
	case sectionYield:
		runtime.Gosched()
	case sectionStock:
		left, err := client.store.Get(context.Background(), run.request.StockKey).Int64()
		check(err)
		check(client.store.Set(context.Background(), run.request.StockKey, left-1, 0).Err())
	}
	time.Sleep(time.Duration(run.request.PauseUs) * time.Microsecond)
}
