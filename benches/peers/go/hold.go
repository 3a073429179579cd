package main

import (
	"runtime"
	"sync"
)

// hold takes many locks and leaves them to the library's renewal.
func hold(client client, request holdRequest) []guard {
	guards := make([]guard, request.Locks)
	var tasks sync.WaitGroup
	for task := range request.Tasks {
		tasks.Go(func() {
			for index := task; index < len(guards); index += request.Tasks {
				guards[index] = client.lock(request.Target.Name.child(index))
			}
		})
	}
	tasks.Wait()
	return guards
}

func countLost(guards []guard) (lost int) {
	for _, guard := range guards {
		if !guard.isHeld() {
			lost++
		}
	}
	return lost
}

// liveMemory is the bytes of heap and stacks that a collection leaves.
func liveMemory() int64 {
	runtime.GC()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	return int64(memory.HeapAlloc + memory.StackInuse)
}
