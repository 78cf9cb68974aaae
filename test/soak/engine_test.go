package soak_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
)

const ringSize, keepLimit = 256, 64

// A keeper is a program that answers packets, and keeps as many as it may.
type keeper struct {
	t       *testing.T
	pause   sync.RWMutex
	handled atomic.Uint64

	mu       sync.Mutex
	kept     []tile.Kept
	released int
}

// payloadFrom ties a payload to its source port, so that a reused frame shows.
func payloadFrom(port uint16) []byte {
	return bytes.Repeat(binary.BigEndian.AppendUint16(nil, port), 8+int(port%32))
}

func (k *keeper) handle(b *tile.Batch) {
	k.pause.RLock()
	defer k.pause.RUnlock()
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, p := range b.Packets() {
		if !bytes.Equal(p.Payload(), payloadFrom(p.Src().Port())) {
			k.t.Errorf("a packet from %v has %x", p.Src(), p.Payload())
		}
		if kept, ok := b.Keep(&p); ok {
			k.kept = append(k.kept, kept)
		}
		_ = b.Reply(&p, p.Payload()) // a failure is counted
		k.handled.Add(1)
	}
}

func (k *keeper) release() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.kept) < keepLimit {
		k.t.Errorf("only %d packets could be kept", len(k.kept))
	}
	for _, p := range k.kept {
		if !bytes.Equal(p.Payload(), payloadFrom(p.Src().Port())) {
			k.t.Errorf("a kept packet from %v has %x", p.Src(), p.Payload())
		}
	}
	tile.Release(k.kept...)
	k.released, k.kept = k.released+len(k.kept), k.kept[:0]
}

func soakEngine(t *testing.T) {
	testutil.NoLeaks(t)
	card, k, used := softnic.New(softnic.Config{}), &keeper{t: t}, history{}
	simulated := engine.Config{Tiles: tiles, RingSize: ringSize, KeepLimit: keepLimit}
	simulated.Interface = seam.Plug(&simulated, card)
	e := testutil.Must(engine.Open(simulated))
	add := func(port uint16) *engine.Flow {
		return testutil.Must(e.AddFlow(engine.FlowConfig{Rule: flow.Rule{Port: port}, NewHandler: func(int) tile.Handler { return k.handle }}))
	}
	var offered uint64
	send := func(port uint16, n int) {
		for range n {
			offered++
			from := 1 + uint16(offered%60000)
			card.Receive(testframe.Spec{
				Src: netip.AddrPortFrom(netip.MustParseAddr(testutil.PeerIP4), from), Payload: payloadFrom(from),
				Dst: netip.AddrPortFrom(netip.MustParseAddr(testutil.HostIP4), port),
			}.Build())
		}
	}
	settle := func() {
		testutil.Eventually(t, fmt.Sprint("the counts to reach ", offered), func() bool {
			s := e.Stats()
			return s.Delivered+total(s.Drops) == offered && s.Sent+total(s.SendDrops) == s.Delivered
		})
	}
	add(steadyPort)
	if err := e.Start(); err != nil {
		t.Fatal(err)
	}
	faults := []func(tile int){card.FailReceiveQueue, card.FailSendQueue, card.OverrunCQ, card.OverrunSendCQ}
	for round := range rounds {
		side := add(sidePort(round))
		send(sidePort(round), 200)
		err := side.Close()
		settle()

		k.pause.Lock()
		send(steadyPort, 3*tiles*ringSize)
		k.pause.Unlock()
		settle()

		recovered := e.Stats().Events[engine.QueueRecovered]
		faults[round%len(faults)](round / len(faults) % tiles)
		send(steadyPort, 200)
		testutil.Eventually(t, "the queue to recover", func() bool { return e.Stats().Events[engine.QueueRecovered] > recovered })
		settle()
		if k.release(); err != nil || t.Failed() {
			t.Fatalf("round %d: %v", round, err)
		}

		var memory runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&memory)
		used.sample(os.Getpid())
		used.add(liveHeap, int(memory.HeapAlloc/kib))
		used.add(goroutines, runtime.NumGoroutine())
	}
	used.requireFlat(t, map[string]int{liveHeap: 256, ringSpace: 0, descriptors: 0, threads: 6, goroutines: 0})
	err := errors.Join(e.Close(), card.Close())
	s := e.Stats()
	t.Logf("%d offered = %d delivered + %d dropped; %d replies sent + %d dropped; %d kept; %d queues recovered",
		offered, s.Delivered, total(s.Drops), s.Sent, total(s.SendDrops), k.released, s.Events[engine.QueueRecovered])
	if err != nil || s.Delivered != k.handled.Load() || s.Delivered+total(s.Drops) != offered || s.Drops["out_of_buffer"] == 0 {
		t.Errorf("%v, with %d offered and %d handled: %+v", err, offered, k.handled.Load(), s)
	}
}
