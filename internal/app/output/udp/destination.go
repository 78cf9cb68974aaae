package udp

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/loop"
	"github.com/millrace-io/millrace/internal/app/output/probe"
	"github.com/millrace-io/millrace/internal/app/output/queue"
	"github.com/millrace-io/millrace/internal/app/output/resolve"
	"github.com/millrace-io/millrace/internal/host"
)

// The events.
const (
	nameUnresolved = "name_unresolved"
	nameResolved   = "name_resolved"
	nameMoved      = "name_moved"
	loopStopped    = "loop_stopped"
	loopEnded      = "loop_ended"
)

// closeGrace is how long after Prepare a Close still waits for a name's first
// answer, so that a short run loses nothing to a working name.
const closeGrace = 300 * time.Millisecond

var (
	errNoAnswer = errors.New("the destination's name has had no answer yet")
	errLoop     = errors.New("the destination is this host, and sending would feed a flow back into itself")
)

// A destination keeps a socket aimed at one collector, while names, addresses
// and interfaces change.
type destination struct {
	config *config
	env    kind.Env
	name   string
	port   uint16
	guard  *loop.Sender
	queue  *queue.Queue[note]
	late   lateLosses
	health health
	bypass bypass

	address    atomic.Pointer[resolve.Result]
	answered   chan struct{} // closed once packets need wait no longer for the name
	endWait    func()
	unfollow   func()
	preparedAt time.Time

	// These belong to the writer's goroutine.
	laneCount int
	lanes     []*lane     // nil while there is no socket
	links     []host.Link // the reading that the lanes were checked against
	hop       nextHop
}

func (p *pool) prepareDestination(to kind.Destination, env kind.Env, lanes int) (*destination, error) {
	c := p.config
	d := &destination{
		config: c, env: env, name: textOf(to), port: to.Port, laneCount: lanes,
		answered: make(chan struct{}), unfollow: func() {}, preparedAt: time.Now(),
		hop:    nextHop{log: env.Log, monitor: env.Host, splitters: &p.splitters, changed: make(chan struct{}, 1)},
		health: health{env: env, target: probe.Target{Method: c.probe, Host: to.Host, Link: c.link}, changed: p.updateRoster},
	}
	reasons := []queue.Reason{notUDP, tooLarge, refused, unreachable, unresolved, looped}
	if c.keepSource {
		reasons = append(reasons, badSource)
	}
	d.queue = queue.New(&writer{destination: d}, env, reasons...)
	d.endWait = sync.OnceFunc(func() { close(d.answered) })
	d.address.Store(&resolve.Result{Err: errNoAnswer})
	addr, static := resolve.Static(to.Host)
	if static {
		if err := c.checkAddress(addr); err != nil {
			return nil, err
		}
	} else {
		addr = netip.IPv4Unspecified() // this socket only shows that one can be opened
	}
	if _, err := d.aimAt(addr); err != nil {
		return nil, err
	}
	d.guard = env.Loops.Watch(env.Host, env.Text, c.keepSource, d.reportLoop)
	if static {
		d.setAddress(resolve.Result{Addr: addr})
	} else {
		d.unfollow = env.Names.Follow(to.Host, d.nameChanged)
	}
	return d, nil
}

// setAddress asks the guard first, so that nothing is sent into a loop.
func (d *destination) setAddress(r resolve.Result) {
	d.guard.MoveTo(netip.AddrPortFrom(r.Addr, d.port))
	d.address.Store(&r)
	d.endWait()
	if d.config.probed() {
		d.health.follow(r)
	}
}

func (d *destination) nameChanged(now resolve.Result) {
	if now.Addr.IsValid() {
		if err := d.config.checkAddress(now.Addr); err != nil {
			now = resolve.Result{Err: err}
		}
	}
	before := d.address.Load()
	d.setAddress(now)
	address := zap.Stringer("address", now.Addr)
	switch {
	case !now.Addr.IsValid():
		d.env.Log.Error("the destination's name has no address; its packets are dropped until it has", zap.Error(now.Err))
		d.env.Event(nameUnresolved)
	case now.Err != nil:
		d.env.Log.Warn("the destination's name does not resolve; its last address stays in use", address, zap.Error(now.Err))
		d.env.Event(nameUnresolved)
	case before.Addr.IsValid() && before.Addr != now.Addr:
		d.env.Log.Info("the destination's name has moved", address, zap.Stringer("before", before.Addr))
		d.env.Event(nameMoved)
	case !errors.Is(before.Err, errNoAnswer):
		d.env.Log.Info("the destination's name resolves now", address)
		d.env.Event(nameResolved)
	}
}

func (d *destination) reportLoop(path string) {
	if path == "" {
		d.env.Log.Info("the loop has ended, so sending resumes")
		d.env.Event(loopEnded)
		return
	}
	d.env.Log.Error("sending is stopped, as it would feed a flow back into itself; move the collector, or narrow the rule to an address",
		zap.String("loop", path))
	d.env.Event(loopStopped)
}

// ready readies the lanes for a chunk, or says why its packets are lost.
func (d *destination) ready() (queue.Reason, error) {
	address := d.address.Load()
	if !address.Addr.IsValid() {
		return unresolved, address.Err
	}
	if d.guard.Stopped() {
		return looped, errLoop
	}
	return d.aimAt(address.Addr)
}

// aimAt opens a new socket if the address or the interface is not the old one's.
func (d *destination) aimAt(addr netip.Addr) (queue.Reason, error) {
	to := netip.AddrPortFrom(addr, d.port)
	links := d.env.Host.Links()
	sameAddress := d.lanes != nil && d.lanes[0].to == to
	if sameAddress && sameReading(links, d.links) {
		return queue.Sent, nil
	}
	var link host.Link
	if d.config.link != "" {
		var err error
		if link, err = host.LinkByName(links, d.config.link); err != nil {
			return unreachable, fmt.Errorf("interface=%s: %w", d.config.link, err)
		}
	}
	isLocal := loop.IsLocal(links, addr)
	reopen := !sameAddress || d.lanes[0].link != link.Index
	if reopen {
		if err := d.openLanes(to, link.Index); err != nil {
			return queue.WriteError, err
		}
	}
	if reopen || d.lanes[0].isLocal != isLocal {
		d.setLocal(isLocal)
	}
	d.links = links
	return queue.Sent, nil
}

// setLocal says whether the address is this host's, which only the kernel reaches.
func (d *destination) setLocal(isLocal bool) {
	for _, l := range d.lanes {
		l.isLocal = isLocal
	}
	d.hop.dead = false
	d.hop.read(d.lanes[0])
	if err := errors.Join(d.bypass.stop(), d.startBypass(d.lanes[0])); err != nil {
		d.env.Log.Warn("bypass cannot be set up, so packets go by the kernel", zap.Error(err))
	}
}

// sameReading relies on the monitor, which never changes a list that it has handed out.
func sameReading(a, b []host.Link) bool {
	return len(a) == len(b) && (len(a) == 0 || &a[0] == &b[0])
}

func (*destination) Commit() {}

// Start keeps the first packets in the queue until the name has an answer.
func (d *destination) Start() { <-d.answered }

// stopWaiting keeps Close from waiting for silent DNS. Replay must lose nothing,
// so it waits for the lookup's own timeout.
func (d *destination) stopWaiting() {
	if d.env.Lossless {
		return
	}
	select {
	case <-d.answered:
	case <-time.After(closeGrace - time.Since(d.preparedAt)):
		d.endWait()
	}
}

// openLanes replaces the lanes, unless it fails.
func (d *destination) openLanes(to netip.AddrPort, link int) error {
	var lanes []*lane
	for len(lanes) < d.laneCount {
		l, err := d.openLane(to, link, lanes)
		if err != nil {
			return errors.Join(err, closeAll(lanes))
		}
		lanes = append(lanes, l)
	}
	_ = d.closeLanes() // closing a datagram socket loses nothing
	d.lanes = lanes
	return nil
}

// openLane opens one more. A collector tells exporters apart by port, so the
// lanes share one UDP socket. A raw socket has no port, and is locked while it
// sends, so each lane has its own.
func (d *destination) openLane(to netip.AddrPort, link int, others []*lane) (l *lane, err error) {
	l = &lane{config: d.config, late: &d.late, hop: &d.hop}
	if len(others) == 0 || d.config.keepSource {
		l.socket, err = openSocket(to, link, d.config, unix.IPPROTO_UDP)
	} else {
		l.socket = others[0].share()
	}
	if err != nil {
		return nil, err
	}
	if d.config.mtu != 0 && to.Addr().Is6() {
		l.fragmenter, err = newFragmenter(to, link, d.config, &d.late)
		if err != nil {
			return nil, errors.Join(err, l.close())
		}
	}
	return l, nil
}

func (d *destination) closeLanes() error { return errors.Join(d.bypass.stop(), closeAll(d.lanes)) }

func closeAll(lanes []*lane) (err error) {
	for _, l := range lanes {
		err = errors.Join(err, l.close())
	}
	return err
}

func (d *destination) stats() kind.Stats {
	s := d.late.apply(func() kind.Stats {
		s := d.queue.Stats()
		if d.config.bypass {
			d.bypass.addTo(&s)
		}
		return s
	})
	if d.config.probed() {
		s.Up = new(!d.health.down.Load())
	}
	return s
}

func (d *destination) Close() error {
	d.unfollow()
	d.health.stop()
	d.guard.Close()
	return d.closeLanes()
}
