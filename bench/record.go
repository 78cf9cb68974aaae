package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/tile"
)

// recordBenchmarks count all the CPU time that a recording takes: the tile's, with
// receiving, and the writer's, with the kernel's. The peer only writes the finished bytes.
var recordBenchmarks = []benchmark{
	{"record", true, recordJob{payload: 1200, limit: 1.3}.run},
	{"record_small", false, recordJob{}.run},
	{"record_direct", false, recordJob{payload: 1200, options: ",direct"}.run},
}

const (
	recordRound   = 64 << 20 // bytes, roughly
	recordBacklog = 2 << 20  // beyond which the card waits for the writer
)

type recordJob struct {
	payload int
	options string
	limit   float64
}

func (j recordJob) run(s *session) (r result, err error) {
	runtime.LockOSThread() // so that this thread's time can be told from the writer's
	defer runtime.UnlockOSThread()
	dir, err := os.MkdirTemp(s.dir, "record")
	if err != nil {
		return r, err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "ours")
	out, err := must(output.Parse("pcap:"+path+j.options)).Prepare(context.Background(), output.Env{Log: zap.NewNop()})
	if err != nil {
		return r, err
	}
	out.Commit()
	defer func() { err = errors.Join(err, out.Close()) }()
	job := receiveJob{payload: j.payload, handler: func(*receiver) tile.Handler { return out.NewHandler("record", 0) }}
	receiver := newReceiver(job)
	defer receiver.close()

	frameSize := packet.EthernetSize + packet.IPv4Size + packet.UDPSize + cmp.Or(j.payload, largestPayload)
	laps := recordRound / frameSize / job.lap()
	packets := float64(laps * job.lap())
	var recorded []byte
	var tileCosts []float64
	ours := func() (float64, error) {
		if err := os.Truncate(path, 0); err != nil {
			return 0, err
		}
		var onTile time.Duration
		before := otherThreadsTime()
		for range laps {
			onTile += lapCPUTime(receiver)
			awaitQueued(out, recordBacklog/frameSize)
		}
		awaitQueued(out, 0)
		took := onTile + otherThreadsTime() - before
		tileCosts = append(tileCosts, float64(onTile)/packets)
		for reason, n := range out.Stats().Drops {
			if n > 0 {
				return 0, fmt.Errorf("the recorder lost %d packets as %s", n, reason)
			}
		}
		var err error
		if recorded == nil {
			recorded, err = os.ReadFile(path)
		}
		return float64(took) / packets, err
	}
	peer := func() (float64, error) {
		took, err := writePlainly(filepath.Join(dir, "peer"), recorded)
		return float64(took) / packets, err
	}
	r, err = alternate(s.turns(15), ours, peer)
	if err != nil {
		return r, err
	}
	r.Limit = j.limit
	r.Note = fmt.Sprintf("plain 1 MiB writes of the same bytes; %.0f of ours is on the tile", median(tileCosts))
	return r, nil
}

// awaitQueued avoids time.Sleep, which would give other threads work.
func awaitQueued(out output.Output, most int) {
	for out.Stats().Queued > uint64(most) {
		_ = unix.Nanosleep(&unix.Timespec{Nsec: 500e3}, nil) // a signal only makes it look sooner
	}
}

// lapCPUTime leaves out the card's work, and the time for which the writer had the CPU.
func lapCPUTime(r *receiver) time.Duration {
	var start time.Duration
	r.card.lap(func() int {
		if start == 0 {
			start = threadCPUTime()
		}
		return r.tile.Step()
	})
	return threadCPUTime() - start
}

func otherThreadsTime() time.Duration {
	return readClock(unix.CLOCK_PROCESS_CPUTIME_ID) - threadCPUTime()
}

// writePlainly empties the file as the recorder's is emptied, and returns the CPU time of the writes.
func writePlainly(path string, data []byte) (time.Duration, error) {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return 0, err
	}
	start := threadCPUTime()
	for left := len(data); left > 0; left -= 1 << 20 {
		// Laps repeat, so one block stands for all. It stays in the cache, which favours the peer.
		if _, err := f.Write(data[:min(left, 1<<20)]); err != nil {
			return 0, errors.Join(err, f.Close())
		}
	}
	return threadCPUTime() - start, errors.Join(f.Truncate(0), f.Close())
}
