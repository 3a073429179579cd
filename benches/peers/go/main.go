// Command worker runs rueidislock or redsync for the benchmark harness:
// a line of JSON in, a line of JSON out.
package main

import (
	"bufio"
	"encoding/json"
	"log"
	"os"
)

func main() {
	var clients []client
	var guards []guard
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		line := input.Bytes()
		switch op := parse[struct{ Op op }](line).Op; op {
		case opConnect:
			clients = connect(parse[connectRequest](line))
			reply(nil)
		case opCycle:
			run := startCycles(clients, parse[cycleRequest](line))
			reply(nil)
			reply(run.timeline())
		case opHold:
			before := liveMemory()
			guards = hold(clients[0], parse[holdRequest](line))
			reply(max(0, liveMemory()-before))
		case opCountLost:
			reply(countLost(guards))
		default:
			log.Fatalf("unsupported request %q", op)
		}
	}
}

func parse[T any](line []byte) (request T) {
	check(json.Unmarshal(line, &request))
	return request
}

func reply(value any) {
	check(json.NewEncoder(os.Stdout).Encode(value))
}

// check ends the worker on an error, which the harness reports as a failed run.
func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
