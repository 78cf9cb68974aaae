package udp

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/loop"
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
	port   uint16
	guard  *loop.Sender

	address    atomic.Pointer[resolve.Result]
	answered   chan struct{} // closed once packets need wait no longer for the name
	endWait    func()
	unfollow   func()
	preparedAt time.Time

	// These belong to the writer's goroutine.
	forwarder *forwarder  // nil while there is no socket
	links     []host.Link // the reading that the forwarder was checked against
}

func prepareDestination(c *config, to kind.Destination, env kind.Env) (*destination, error) {
	d := &destination{config: c, env: env, port: to.Port, answered: make(chan struct{}), unfollow: func() {}, preparedAt: time.Now()}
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

// ready readies the forwarder for a chunk, or says why its packets are lost.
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
	sameAddress := d.forwarder != nil && d.forwarder.to == to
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
	if !sameAddress || d.forwarder.link != link.Index {
		sock, err := openSocket(to, link.Index, d.config)
		if err != nil {
			return queue.WriteError, err
		}
		_ = d.closeSocket() // closing a datagram socket loses nothing
		d.forwarder = &forwarder{socket: sock}
	}
	d.forwarder.isLocal = loop.IsLocal(links, addr)
	d.links = links
	return queue.Sent, nil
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

func (d *destination) closeSocket() error {
	if d.forwarder == nil {
		return nil
	}
	return d.forwarder.close()
}

func (d *destination) Close() error {
	d.unfollow()
	d.guard.Close()
	return d.closeSocket()
}
