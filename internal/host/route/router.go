//go:build linux

// Package route tells tiles which headers the kernel would give a datagram.
//
// It copies no routing table. It asks the kernel about each flow in use, which
// honours policy rules, multipath and path MTUs, and keeps the answers in a
// table of fixed size. After a change it asks again; the old answer serves
// until the new one is in. Each tile builds headers from that table into a
// Cache of its own, which one shared counter, the epoch, invalidates.
package route

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/undo"
	"github.com/millrace-io/millrace/internal/wire/header"
)

// A Router follows the kernel's routing for one port.
type Router struct {
	epoch  atomic.Uint64 // rises with each change and each tick; never 0
	ticks  atomic.Int64
	config atomic.Pointer[config]
	closed atomic.Bool
	table  table

	monitor *host.Monitor
	report  func(error)
	failing bool // since the last report; it belongs to follow

	misses          chan flow
	changed         chan struct{}
	configStale     atomic.Bool
	neighboursStale atomic.Bool

	mu         sync.Mutex // held from asking the kernel until the answer is stored
	conn       *kernelConn
	neighbours map[host.Neighbour]*neighbour
	sweeps     int

	done      chan struct{}
	workers   sync.WaitGroup
	resources undo.Stack
}

// New starts to follow the kernel. The user gave the named interface. The
// physical one sends the frames: it is the same, or the port under a VLAN,
// bond or Hyper-V interface.
//
// When the kernel cannot be asked, the router keeps trying, and calls report
// once, on a goroutine that Close waits for.
func New(monitor *host.Monitor, physical, named string, report func(error)) (*Router, error) {
	r := newRouter(monitor, dialKernel, report)
	if err := r.start(physical, named); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

func newRouter(monitor *host.Monitor, dial func() (host.Netlink, error), report func(error)) *Router {
	r := &Router{
		monitor: monitor, report: report, conn: &kernelConn{dial: dial}, neighbours: map[host.Neighbour]*neighbour{},
		misses: make(chan flow, 1024), changed: make(chan struct{}, 1), done: make(chan struct{}),
	}
	r.table.seed = [3]uint64{rand.Uint64(), rand.Uint64(), rand.Uint64()}
	r.epoch.Store(1)
	r.resources.Push(func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.conn.Close()
	})
	return r
}

func (r *Router) start(physical, named string) error {
	cancel := r.monitor.Subscribe(host.Links|host.Routes|host.Neighbours, r.hostChanged)
	r.resources.Push(func() error {
		cancel()
		return nil
	})
	links, err := r.monitor.Refresh()
	if err != nil {
		return err
	}
	for _, name := range []string{physical, named} {
		if _, err := host.LinkByName(links, name); err != nil {
			return err
		}
	}
	c, err := loadConfig(r.conn, links, physical, named)
	if err != nil {
		return err
	}
	r.config.Store(c)
	r.workers.Go(r.learn)
	r.workers.Go(r.follow)
	r.workers.Go(r.tick)
	return nil
}

// Close stops the router. Every Lookup then returns nil.
func (r *Router) Close() error {
	if r.closed.Swap(true) {
		return nil
	}
	r.epoch.Add(1)
	close(r.done)
	r.workers.Wait()
	return r.resources.Run()
}

// resolveTimeout exceeds the three seconds that the kernel tries by default.
const resolveTimeout = 5 * time.Second

// Resolve returns the headers for a flow, or says why the port cannot carry it.
// It waits for the next hop's MAC, for five seconds at most.
func (r *Router) Resolve(ctx context.Context, src, dst netip.AddrPort) (spec header.Spec, maxPayload int, err error) {
	for deadline, asked := time.Now().Add(resolveTimeout), false; ; asked = true {
		p, ready, err := r.tryResolve(flowOf(src, dst), asked)
		if ready {
			return p.spec, p.maxPayload, nil
		}
		if err == nil && time.Now().After(deadline) {
			err = errSilent(p.next)
		}
		if err == nil {
			select {
			case <-time.After(5 * time.Millisecond):
				continue
			case <-ctx.Done():
				err = fmt.Errorf("waiting for the MAC of %s: %w", p.next.Addr, context.Cause(ctx))
			}
		}
		return header.Spec{}, 0, fmt.Errorf("cannot reach %s through %s: %w", dst.Addr(), r.config.Load().named.Name, err)
	}
}

func errSilent(hop host.Neighbour) error {
	return fmt.Errorf("the next hop, %s, does not answer ARP or neighbour discovery: %w", hop.Addr, unix.EHOSTUNREACH)
}

func (r *Router) tryResolve(f flow, asked bool) (p path, ready bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed.Load() {
		return p, false, net.ErrClosed
	}
	if !asked { // the caller may have made a device whose notification is still on its way
		if _, err := r.monitor.Refresh(); err != nil {
			return p, false, err
		}
		if err := r.reloadConfig(); err != nil {
			return p, false, err
		}
	}
	if p, err = r.config.Load().findPath(r.conn, f); err != nil || p.next == (host.Neighbour{}) {
		return p, err == nil, err
	}
	n := r.neighbourAt(p.next)
	if state := r.readNeighbour(n); asked && state == unix.NUD_FAILED {
		return p, false, errSilent(p.next)
	}
	allowed := r.useNeighbour(n)
	if mac := n.mac.Load(); mac != nil {
		p.spec.DstMAC = *mac
		return p, true, nil
	}
	if !allowed {
		if err := solicit(p.next); err != nil {
			return p, false, fmt.Errorf("resolving %s without CAP_NET_ADMIN: %w", p.next.Addr, err)
		}
	}
	return p, false, nil
}
