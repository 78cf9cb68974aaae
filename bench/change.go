package main

import (
	"context"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/tile"
)

// changeBenchmarks time the control plane, on sockets, in process CPU time.
var changeBenchmarks = []benchmark{
	{"change_remove_half", false, removeHalf},
	{"change_one_conn", false, oneConnBesideMany},
}

func startOnSockets() (*engine.Engine, error) {
	e, err := engine.Open(engine.Config{Backend: engine.Socket})
	if err != nil {
		return nil, err
	}
	return e, e.Start()
}

// processCPU returns the nanoseconds that all threads spend while work runs.
func processCPU(work func() error) (float64, error) {
	var before, after unix.Timespec
	err := errors.Join(unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &before), work(), unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &after))
	return float64(after.Nano() - before.Nano()), err
}

func removeHalf(s *session) (result, error) {
	const flows = 10000
	if !s.isolated {
		return result{}, skipped("needs root, for a network of its own")
	}
	configs := make([]engine.FlowConfig, flows)
	for i := range configs {
		configs[i] = engine.FlowConfig{Rule: flow.Rule{Addr: loopback, Port: uint16(10000 + i)}, NewHandler: func(int) tile.Handler { return func(*tile.Batch) {} }}
	}
	var starting float64
	removing := func() (ns float64, err error) {
		e, err := startOnSockets()
		if err != nil {
			return 0, err
		}
		defer e.Close()
		var open []*engine.Flow
		starting, err = processCPU(func() (err error) {
			open, err = e.AddFlows(configs...)
			return err
		})
		if err != nil {
			return 0, err
		}
		return processCPU(func() error {
			_, err := e.Apply(context.Background(), engine.Change{Remove: open[:flows/2]})
			return err
		})
	}
	r, err := alternate(5, removing, func() (float64, error) { return starting, nil })
	r.Ours, r.Peer, r.Unit = r.Ours/1e6, r.Peer/1e6, "ms"
	r.Limit, r.Note = 1, "against starting all 10,000"
	return r, err
}

func oneConnBesideMany(*session) (result, error) {
	const others, repeats = 2000, 50
	var cycles [2]func() (float64, error)
	for side, open := range []int{others, 0} {
		e, err := startOnSockets()
		if err != nil {
			return result{}, err
		}
		defer e.Close()
		for range open {
			if _, err := e.ListenPacket("udp4", "127.0.0.1:0"); err != nil {
				return result{}, err
			}
		}
		cycles[side] = func() (float64, error) {
			ns, err := processCPU(func() error { return openAndClose(e, repeats) })
			return ns / repeats / 1e3, err
		}
	}
	r, err := alternate(11, cycles[0], cycles[1])
	r.Unit, r.Limit, r.Note = "µs", 2, "beside 2,000, against alone"
	return r, err
}

func openAndClose(e *engine.Engine, times int) error {
	for range times {
		c, err := e.ListenPacket("udp4", "127.0.0.1:0")
		if err != nil {
			return err
		}
		if err := c.Close(); err != nil {
			return err
		}
	}
	return nil
}
