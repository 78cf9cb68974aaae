package mlx5_test

import (
	"errors"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
	"github.com/millrace-io/millrace/rss"
)

const (
	ringSize = 256
	sendSize = 128
	spares   = 8
)

var testKey = func() (k rss.Key) {
	for i := range k {
		k[i] = byte(i*i*37 + 11)
	}
	return k
}()

// A rig is the driver on a software NIC. The test's goroutine plays every tile.
type rig struct {
	*mlx5.Device
	t      testing.TB
	card   *softnic.Card
	tiles  int
	events chan backend.Event
	table  atomic.Pointer[classify.Table]
	rules  []flow.Rule
	drops  drop.Counts
	burst  backend.Burst
	// received is for a test's own count.
	received int
}

// newCard fails the test if the card ends with a fault or a leak.
func newCard(t testing.TB, cfg softnic.Config) *softnic.Card {
	card := softnic.New(cfg)
	t.Cleanup(func() { testutil.Check(t, card.Close()) })
	return card
}

func tryOpen(t testing.TB, card *softnic.Card, tiles int, opts mlx5.Options, changes ...func(*backend.Config)) (*rig, error) {
	r := &rig{t: t, card: card, tiles: tiles, events: make(chan backend.Event, 100)}
	cfg := backend.Config{
		Interface: card.Interface(), Tiles: tiles, RingSize: ringSize, SendSize: sendSize, Spares: spares,
		Key: testKey, Report: func(e backend.Event) { r.events <- e },
	}
	for _, change := range changes {
		change(&cfg)
	}
	var err error
	r.Device, err = mlx5.Open(card.Kernel(), cfg, opts)
	return r, err
}

func open(t testing.TB, card *softnic.Card, tiles int, opts mlx5.Options, rules ...string) *rig {
	t.Helper()
	return openWith(t, card, tiles, opts, func(*backend.Config) {}, rules...)
}

func openWith(t testing.TB, card *softnic.Card, tiles int, opts mlx5.Options, change func(*backend.Config), rules ...string) *rig {
	t.Helper()
	r, err := tryOpen(t, card, tiles, opts, change)
	testutil.Check(t, err)
	t.Cleanup(func() { testutil.Check(t, r.Close()) })
	testutil.Check(t, r.steer(rules...))
	return r
}

func start(t testing.TB, cfg softnic.Config, tiles int, rules ...string) *rig {
	t.Helper()
	return open(t, newCard(t, cfg), tiles, mlx5.Options{}, rules...)
}

var hostScope = backend.Scope{MAC: [6]byte{2, 0, 0, 0, 0, 2}, Addrs: []netip.Addr{netip.MustParseAddr("198.18.0.2"), netip.MustParseAddr("fd00::2")}}

func (r *rig) steer(texts ...string) error { return r.steerIn(hostScope, texts...) }

func (r *rig) steerIn(scope backend.Scope, texts ...string) error {
	var rules []flow.Rule
	var entries []classify.Entry
	for i, text := range texts {
		rule, err := flow.Parse(text)
		testutil.Check(r.t, err)
		rules, entries = append(rules, rule), append(entries, classify.Entry{Rule: rule, Flow: uint16(i)})
	}
	if err := r.SetScope(&scope); err != nil {
		return err
	}
	if err := r.Add(rules); err != nil {
		return err
	}
	r.table.Store(classify.New(entries))
	old := r.rules
	r.rules = rules
	return r.Remove(old)
}

func (r *rig) poll(tile int) (taken int) { return r.pollQueue(r.Queues(tile)[0]) }

func (r *rig) pollQueue(q backend.Queue) (taken int) {
	r.burst = backend.Burst{Rules: &r.table, Drops: &r.drops}
	return q.Poll(&r.burst)
}

// A delivery is a copy of a delivered packet.
type delivery struct {
	tile     int
	flow     uint16
	src, dst netip.AddrPort
	encap    packet.Encap
	payload  string
	unixNano int64
}

func (r *rig) drain() (all []delivery) {
	for tile := range r.tiles {
		for _, q := range r.Queues(tile) {
			for r.pollQueue(q) > 0 {
				for _, d := range r.burst.Descs[:r.burst.N] {
					all = append(all, delivery{tile, d.Flow, d.Src(), d.Dst(), d.Encap, string(d.Payload()), q.UnixNano(d.Stamp)})
				}
				q.Recycle()
			}
		}
	}
	return all
}

func (r *rig) receive(frame []byte, want softnic.Fate) {
	r.t.Helper()
	if got := r.card.Receive(frame); got != want {
		r.t.Fatalf("the frame was %v, want %v: %x", got, want, frame)
	}
}

func (r *rig) outOfBuffer() uint64 {
	var total drop.Counts
	r.Drops(&total)
	return total[drop.OutOfBuffer]
}

func (r *rig) expectEvent(kind backend.EventKind, tile int, text string) {
	r.t.Helper()
	for timeout := time.After(time.Minute); ; {
		select {
		case e := <-r.events:
			if e.Kind != kind || e.Tile != tile {
				r.t.Fatalf("got event %+v, want %s on tile %d", e, kind, tile)
			}
			if strings.Contains(e.Err.Error(), text) {
				return
			}
		case <-timeout:
			r.t.Fatalf("no %s event that says %q", kind, text)
		}
	}
}

func wantError(t testing.TB, err, target error, text string) {
	t.Helper()
	if err == nil || target != nil && !errors.Is(err, target) || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want %v that says %q", err, target, text)
	}
}
