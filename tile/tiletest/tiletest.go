// Package tiletest runs a handler in a test, with no engine, socket, privilege
// or goroutine. Packets take the engine's own path from the parser to the handler,
// and what the handler sends is returned rather than sent.
//
// It is stricter than an engine, so that mistakes show:
//
//   - A handler's panic reaches the test.
//   - When the handler returns, every byte of its packets becomes [Poison].
//   - A packet that is kept and never released fails the test.
//
// It works inside a [testing/synctest] bubble and in a fuzz target. It is not for
// benchmarks: it allocates for each packet, and holds that until the test ends.
package tiletest

import (
	"maps"
	"net/netip"
	"runtime/debug"
	"sync/atomic"
	"testing"
	"time"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/tile"
)

// Poison is written over a packet that the handler may no longer use. A kept
// packet gets it in the first call of a Tile's methods after its release.
const Poison = 0xdb

const defaultKeepLimit = 1024

var anyDatagram = []flow.Rule{
	{AnyPort: true},
	{AnyPort: true, Tunnel: flow.GRE},
	{AnyPort: true, Tunnel: flow.ERSPAN},
	{AnyPort: true, Tunnel: flow.VXLAN},
	{AnyPort: true, Tunnel: flow.Geneve},
}

// A Tile is tile 0 of an engine that has one flow. One goroutine at a time may use it.
//
// It has no routes. Its sends never find the queue full, and a destination
// that is BypassOnly takes nothing.
type Tile struct {
	// KeepLimit is how many packets may be kept at once. New sets it to 1024, an
	// engine's default. Lower it to see what the handler does when Keep fails.
	KeepLimit int

	test     testing.TB
	loop     *loop.Tile
	sink     *loop.Sink
	queue    queue
	recorder recorder
	local    netip.AddrPort // the first rule's, as far as it tells
	counted  loop.Counters  // as of the last Result
	panicked any
}

// A Result is what came of one call of Deliver or Flush.
type Result struct {
	// Delivered counts the packets that the handler got and did not shed.
	Delivered int
	// Drops counts the others, by an engine's reasons. It holds no zeros.
	Drops map[string]uint64
	// Sent has the handler's replies, sends and forwards in order, without Time or
	// VLANs. A source has only its port where routing would choose the address.
	Sent []Packet
}

// New returns a tile that gives handler the packets of a flow with these rules.
// With no rules it takes every UDP datagram, plain or in a tunnel on its usual port,
// and sends from port 9000.
func New(t testing.TB, handler tile.Handler, rules ...flow.Rule) *Tile {
	t.Helper()
	if handler == nil {
		t.Fatal("tiletest: the handler is nil")
	}
	for i, r := range rules {
		if err := r.Validate(); err != nil {
			t.Fatalf("tiletest: rule %d: %v", i, err)
		}
	}
	tl := &Tile{KeepLimit: defaultKeepLimit, test: t, local: netip.AddrPortFrom(netip.Addr{}, defaultDstPort)}
	// The interval only makes the sink one that gets empty batches. Flush gives them.
	tl.sink = &loop.Sink{Handler: loop.HandlerOf(tl.guard(handler)), Source: tl.local, FlushInterval: time.Hour}
	if len(rules) > 1 {
		tl.sink.Rules = []*classify.Table{tableOf(rules, func(i int) uint16 { return uint16(i) })}
	}
	if len(rules) > 0 {
		tl.local = netip.AddrPortFrom(backend.Specific(rules[0].Addr), rules[0].Port)
		tl.sink.Source = backend.SourceOf(rules[0])
	} else {
		rules = anyDatagram
	}

	var table atomic.Pointer[classify.Table]
	table.Store(tableOf(rules, func(int) uint16 { return 0 }))
	tl.queue.keepLimit = &tl.KeepLimit
	tl.recorder.rules = table.Load()
	tl.loop = loop.NewStepped(loop.Config{Rules: &table, Sender: send.New(nil, &tl.recorder), Report: func(backend.Event) {}})
	tl.loop.SetQueues(0, []backend.Queue{&tl.queue})
	tl.loop.SetSink(0, tl.sink)
	t.Cleanup(func() {
		if n := tl.Kept(); n > 0 {
			t.Errorf("tiletest: %d kept packets were never released; give each to tile.Release before the test ends", n)
		}
	})
	return tl
}

func tableOf(rules []flow.Rule, flowOf func(i int) uint16) *classify.Table {
	entries := make([]classify.Entry, len(rules))
	for i, r := range rules {
		entries[i] = classify.Entry{Rule: r, Flow: flowOf(i)}
	}
	return classify.New(entries)
}

// guard saves a panic from the loop, which would only count it.
func (t *Tile) guard(handler tile.Handler) tile.Handler {
	return func(b *tile.Batch) {
		defer func() {
			t.panicked = recover()
			if t.panicked != nil {
				t.test.Logf("tiletest: the handler panicked: %v\n%s", t.panicked, debug.Stack())
			}
		}()
		handler(b)
	}
}

func (t *Tile) resumePanic() {
	if value := t.panicked; value != nil {
		t.panicked = nil
		t.queue.waiting = nil
		t.result() // what came before the panic is no part of the next call's
		panic(value)
	}
}

// Deliver calls the handler with the packets, up to 64 in a batch, and returns
// once it has had them all. Those that no rule takes or that are unsound are dropped.
func (t *Tile) Deliver(packets ...Packet) Result {
	t.test.Helper()
	t.queue.poisonReleased()
	for i, p := range packets {
		frame, err := p.frame(t.local)
		if err != nil {
			t.test.Fatalf("tiletest: packet %d: %v", i, err)
		}
		if p.Time.IsZero() {
			p.Time = time.Now()
		}
		t.queue.waiting = append(t.queue.waiting, arrival{frame, p.Time})
	}
	for len(t.queue.waiting) > 0 {
		t.loop.Step()
		t.resumePanic()
	}
	return t.result()
}

// Flush calls the handler with the empty batch that a flow's FlushInterval gives.
func (t *Tile) Flush() Result {
	t.queue.poisonReleased()
	t.loop.Attach(0, t.sink)
	t.loop.Detach([]*loop.Sink{t.sink})
	t.resumePanic()
	return t.result()
}

// Kept returns how many packets have been kept and not yet released.
func (t *Tile) Kept() int {
	t.queue.poisonReleased()
	return len(t.queue.kept)
}

func (t *Tile) result() Result {
	t.loop.Publish()
	now, _ := t.loop.Snapshot(nil, nil)
	var drops drop.Counts
	for reason := range drops {
		drops[reason] = now.Drops[reason] - t.counted.Drops[reason]
	}
	r := Result{Delivered: int(now.Delivered.Packets - t.counted.Delivered.Packets), Drops: drops.Named(), Sent: t.recorder.sent}
	maps.DeleteFunc(r.Drops, func(_ string, n uint64) bool { return n == 0 })
	t.counted = now
	t.recorder.sent = nil
	return r
}
