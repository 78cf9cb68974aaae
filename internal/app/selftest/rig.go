package selftest

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/ring"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/rss"
)

const (
	ringSize  = 256
	sendSize  = 128
	batchSize = 64 // the most frames in flight, but for an overrun

	pollInterval = 200 * time.Microsecond
)

// A rig is an open device. One goroutine plays every tile, and tile 0 sends.
type rig struct {
	*tester
	mlx5.Inspector
	sender mlx5.Inspector // the same device, unless there is a peer
	setup  setup
	key    rss.Key
	heard  bool // its first frame came back

	rule     flow.Rule
	scope    backend.Scope
	table    atomic.Pointer[classify.Table]
	arrivals map[uint32]arrival // by serial number
	failure  atomic.Pointer[backend.Event]
}

// An arrival is what became of a probe.
type arrival struct {
	ring.Completion
	came     bool
	copies   int
	tile     int
	steered  bool   // by the flow's rule, rather than by the catch-all
	payload  []byte // nil unless the driver delivered it
	src, dst netip.AddrPort
	unixNano int64
}

func (t *tester) open(s setup) (*rig, error) {
	r := &rig{tester: t, setup: s, key: rss.RandomKey(), arrivals: map[uint32]arrival{}}
	cfg := backend.Config{
		Interface: t.Interface, Tiles: s.tiles, RingSize: ringSize, SendSize: sendSize, Key: r.key, Loopback: t.Peer == "",
		Report: func(e backend.Event) { r.failure.CompareAndSwap(nil, &e) },
	}
	var err error
	r.Device, err = mlx5.Open(t.kernel, cfg, s.Options)
	if err != nil {
		return nil, err
	}
	r.sender = r.Inspector
	if t.Peer != "" {
		cfg.Interface = t.Peer
		cfg.Tiles = 1
		r.sender.Device, err = mlx5.Open(t.peerKernel, cfg, s.Options)
		if err != nil {
			return nil, errors.Join(err, r.Close())
		}
	}
	r.scope = backend.Scope{MAC: t.mac, Addrs: []netip.Addr{t.addr(false, target), t.addr(true, target)}}
	for _, dst := range append([]netip.Addr{t.addr(false, otherTarget), t.addr(true, otherTarget)}, r.scope.Addrs...) {
		if err := r.CatchOwn(dst, t.fromMAC); err != nil {
			return nil, errors.Join(err, r.closeDevices())
		}
	}
	return r, nil
}

func (r *rig) closeDevices() error {
	if r.sender == r.Inspector {
		return r.Close()
	}
	return errors.Join(r.sender.Close(), r.Close())
}

func (r *rig) has(feature string) bool { return r.Info().Features[feature] == "true" }

// steer makes a rule the only one. Its text may name SENDER and TARGET, and
// SENDER6 and TARGET6.
func (r *rig) steer(text string) (err error) {
	text = strings.NewReplacer(
		"SENDER6", r.addr(true, sender).String(), "TARGET6", r.addr(true, target).String(),
		"SENDER", r.addr(false, sender).String(), "TARGET", r.addr(false, target).String(),
	).Replace(text)
	if r.rule, err = flow.Parse(text); err != nil {
		return err
	}
	r.table.Store(classify.New([]classify.Entry{{Rule: r.rule}}))
	return r.SteerOwn(r.rule, &r.scope, r.fromMAC)
}

// await reports whether done came true in time.
func (r *rig) await(done func() bool) bool {
	for deadline := time.Now().Add(r.Timeout); ; time.Sleep(pollInterval) {
		late := time.Now().After(deadline) || r.ctx.Err() != nil
		if done() {
			return true
		} else if late {
			return false
		}
	}
}

// send hands the card a batch, and reports whether it has finished with it.
func (r *rig) send(batch ...probe) bool {
	out := r.sender.SendRing(0)
	if out.Done != out.Posted || r.ctx.Err() != nil { // a stuck queue gets no more
		return false
	}
	for _, f := range batch {
		out.Post(copy(out.Next(), f.bytes), f.offload)
	}
	out.Flush()
	return r.await(func() bool {
		out.Reap()
		return out.Done == out.Posted
	})
}

// poll empties every receive queue into arrivals.
func (r *rig) poll() {
	for queue := range r.setup.tiles * max(1, r.setup.ReceiveQueues) {
		for laps := ringSize; laps > 0 && r.pollOnce(queue); laps-- {
		}
	}
}

func (r *rig) pollOnce(queue int) (took bool) {
	q, burst := r.RX(queue), backend.Burst{Rules: &r.table, Drops: new(drop.Counts)}
	taken, completions := q.PollRaw(&burst)
	for _, c := range completions {
		serial := r.serialOf(c.Frame)
		a := arrival{Completion: c, came: true, copies: r.arrivals[serial].copies + 1, tile: queue % r.setup.tiles, steered: c.Tag == r.Tag()}
		a.Frame = slices.Clone(c.Frame)
		for _, d := range burst.Descs[:burst.N] {
			if d.Frame == mem.Addr(c.Frame) {
				a.payload, a.src, a.dst, a.unixNano = slices.Clone(d.Payload()), d.Src(), d.Dst(), q.UnixNano(d.Stamp)
			}
		}
		r.arrivals[serial] = a
	}
	if taken > 0 {
		q.Recycle()
	}
	return taken > 0
}

// loop sends a batch, and returns what became of each of its frames.
func (r *rig) loop(batch ...probe) []arrival {
	clear(r.arrivals)
	if r.send(batch...) {
		r.await(func() bool {
			r.poll()
			return !slices.ContainsFunc(batch, func(f probe) bool { return !r.arrivals[f.serial].came })
		})
	}
	arrivals := make([]arrival, len(batch))
	for i, f := range batch {
		arrivals[i] = r.arrivals[f.serial]
	}
	return arrivals
}

func (r *rig) one(f probe) arrival { return r.loop(f)[0] }

// returned says what is wrong with an arrival that should hold these bytes.
func (r *rig) returned(a arrival, want []byte) error {
	switch failure := r.failure.Load(); {
	case !a.came && failure != nil:
		return fmt.Errorf("it did not come back: %w", failure.Err)
	case !a.came:
		return errors.New("it did not come back")
	case a.copies > 1:
		return fmt.Errorf("it came back %d times", a.copies)
	case len(a.Frame) != len(want):
		return fmt.Errorf("it came back with %d bytes, not %d", len(a.Frame), len(want))
	}
	for i := range want {
		if a.Frame[i] != want[i] {
			return fmt.Errorf("it came back changed, first at byte %d of %d", i, len(want))
		}
	}
	return nil
}

// delivered says what is wrong with the arrival of a datagram that the rule names.
func (r *rig) delivered(a arrival, f probe) error {
	switch err := r.returned(a, f.bytes); {
	case err != nil:
		return err
	case !a.steered:
		return errors.New("the rule did not take it")
	case a.payload == nil:
		return errors.New("the driver dropped it")
	case !bytes.Equal(a.payload, f.payload) || a.src != f.src || a.dst != f.dst:
		return errors.New("the driver delivered the wrong payload or addresses")
	}
	return nil
}
