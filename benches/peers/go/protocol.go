package main

import "strconv"

// The requests of the harness. Its protocol.rs says what each field means.

type op string

const (
	opConnect   op = "connect"
	opCycle     op = "cycle"
	opHold      op = "hold"
	opCountLost op = "count-lost"
)

type library string

const (
	libraryRedsync     library = "redsync"
	libraryRueidislock library = "rueidislock"
)

type topology string

const (
	topologyCluster topology = "cluster"
	topologyQuorum  topology = "quorum"
)

type naming string

const (
	namingShared   naming = "shared"
	namingPerCycle naming = "per-cycle"
)

type section string

const (
	sectionYield section = "yield"
	sectionStock section = "stock"
)

type lockName string

func (name lockName) child(number int) lockName {
	return name + ":" + lockName(strconv.Itoa(number))
}

// Both libraries offer only a mutex, so the primitive is not read.
type target struct {
	Name lockName `json:"name"`
}

type connectRequest struct {
	Library   library  `json:"library"`
	Topology  topology `json:"topology"`
	Addresses []string `json:"addresses"`
	Store     string   `json:"store"`
	Clients   int      `json:"clients"`
	LeaseMs   int64    `json:"lease_ms"`
	RetryMs   int64    `json:"retry_ms"`
}

type cycleRequest struct {
	Target     target  `json:"target"`
	Naming     naming  `json:"naming"`
	Tasks      int     `json:"tasks"`
	Section    section `json:"section"`
	StockKey   string  `json:"stock_key"`
	PauseUs    int64   `json:"pause_us"`
	DurationMs int64   `json:"duration_ms"`
}

type holdRequest struct {
	Target target `json:"target"`
	Locks  int    `json:"locks"`
	Tasks  int    `json:"tasks"`
}
