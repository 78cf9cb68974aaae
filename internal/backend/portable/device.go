// Package portable moves packets through net.UDPConn, on any operating system, as
// [backend.Sockets]. A goroutine reads each socket and copies its datagrams to the
// tiles, so it is for development and for modest rates.
package portable

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"strconv"
	"sync"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

const (
	defaultBuffer = 16 << 20
	// maxRange bounds the sockets and goroutines of one rule.
	maxRange = 1024
)

// A Device is a set of sockets.
type Device struct {
	cfg    backend.Config
	opts   backend.SocketOptions
	ipv6   bool
	queues []*queue

	// mu is held for a whole change of rules.
	mu    sync.Mutex
	bound map[flow.Rule]*binding

	// portsMu guards what senders read.
	portsMu sync.Mutex
	ports   map[uint16][]*endpoint
	spares  [2]*net.UDPConn // by family, for senders with no socket of their own
}

// A binding is the endpoints that serve a rule.
type binding struct {
	endpoints []*endpoint
	times     int
}

var _ backend.Sockets = (*Device)(nil)

// Open prepares the queues. It takes no traffic until Add.
func Open(cfg backend.Config, opts backend.SocketOptions) (*Device, error) {
	if opts.GRO {
		return nil, fmt.Errorf("GRO: %w; turn it off", errors.ErrUnsupported)
	}
	opts.ReceiveBuffer = cmp.Or(opts.ReceiveBuffer, defaultBuffer)
	d := &Device{cfg: cfg, opts: opts, bound: map[flow.Rule]*binding{}, ports: map[uint16][]*endpoint{}}
	if probe, err := net.ListenUDP("udp6", &net.UDPAddr{IP: net.IPv6loopback}); err == nil {
		d.ipv6 = true
		probe.Close()
	}
	for id := range cfg.Tiles {
		q, err := newQueue(&d.cfg, id, opts.ReceiveBuffer)
		if err != nil {
			return nil, errors.Join(err, d.Close())
		}
		d.queues = append(d.queues, q)
	}
	return d, nil
}

func lacking(r flow.Rule) string {
	first, last := r.Ports()
	switch {
	case r.Tunnel != flow.NoTunnel && r.TunnelPort() == 0:
		return "GRE and ERSPAN"
	case r.VLAN != 0, r.Interface != "", r.HasTile:
		return "vlan=, if= and tile="
	case r.Tunnel != flow.NoTunnel:
	case r.Addr.IsMulticast() && r.Src.IsValid():
		return "source joins"
	case r.Port != 0 && int(last-first) >= maxRange:
		return fmt.Sprintf("ranges of over %d ports", maxRange)
	}
	return ""
}

// addresses returns those that a rule's packets arrive at.
func (d *Device) addresses(r flow.Rule) (list []netip.AddrPort) {
	first, last := r.Port, max(r.Port, r.LastPort)
	if r.Tunnel != flow.NoTunnel {
		first, last, r.Addr = r.TunnelPort(), r.TunnelPort(), netip.Addr{}
		if !r.Everything {
			r.Src = netip.Prefix{} // it speaks of the inner packet
		}
	}
	addrs := []netip.Addr{r.Addr}
	if !r.Addr.IsValid() {
		addrs = slices.DeleteFunc([]netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}, func(a netip.Addr) bool {
			return !backend.InFamily(a.Is6(), r.Src.Addr()) || a.Is6() && !d.ipv6 && !r.Src.IsValid()
		})
	}
	for port := int(first); port <= int(last); port++ {
		for _, a := range addrs {
			list = append(list, netip.AddrPortFrom(a, uint16(port)))
		}
	}
	return list
}

// Bind implements [backend.Sockets].
func (d *Device) Bind(rules []flow.Rule) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for i, r := range rules {
		if err := d.bind(r); err != nil {
			d.release(rules[:i])
			return err
		}
	}
	return nil
}

func (d *Device) bind(r flow.Rule) error {
	if what := lacking(r); what != "" {
		return fmt.Errorf("%v: the portable back end lacks %s: %w; use another, on Linux", r, what, errors.ErrUnsupported)
	}
	b := d.bound[r]
	if b == nil {
		b = new(binding)
		for _, at := range d.addresses(r) {
			e, err := d.hold(at)
			if err != nil {
				d.letGo(b.endpoints)
				return err
			}
			b.endpoints = append(b.endpoints, e)
		}
		d.bound[r] = b
	}
	b.times++
	return nil
}

// hold returns an endpoint that gets an address's packets, and opens one if need be.
func (d *Device) hold(at netip.AddrPort) (*endpoint, error) {
	others := d.ports[at.Port()]
	if i := slices.IndexFunc(others, func(e *endpoint) bool { return e.serves(at.Addr()) }); i >= 0 {
		others[i].holders++
		return others[i], nil
	}
	e, err := d.listen(at)
	if errors.Is(err, host.ErrInUse) && slices.ContainsFunc(others, func(e *endpoint) bool { return e.local.Addr().Is4() == at.Addr().Is4() }) {
		err = fmt.Errorf("%v is beside another flow's address: %w; close that flow first", at, errors.ErrUnsupported)
	}
	if err != nil {
		return nil, err
	}
	d.portsMu.Lock()
	defer d.portsMu.Unlock()
	d.ports[e.local.Port()] = append(d.ports[e.local.Port()], e)
	return e, nil
}

func (d *Device) letGo(endpoints []*endpoint) {
	d.portsMu.Lock()
	defer d.portsMu.Unlock()
	for _, e := range endpoints {
		e.holders--
		if e.holders > 0 {
			continue
		}
		port := e.local.Port()
		d.ports[port] = slices.DeleteFunc(d.ports[port], func(other *endpoint) bool { return other == e })
		if len(d.ports[port]) == 0 {
			delete(d.ports, port)
		}
		e.close()
	}
}

// BindFree implements [backend.Sockets].
func (d *Device) BindFree(r flow.Rule) (_ flow.Rule, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	const attempts = 32 // a port that is free on IPv4 may be taken on IPv6
	for range attempts {
		r.Port = 0
		var first *endpoint
		if first, err = d.hold(d.addresses(r)[0]); err != nil {
			break
		}
		r.Port = first.local.Port()
		err = d.bind(r)
		d.letGo([]*endpoint{first})
		if !errors.Is(err, host.ErrInUse) {
			break
		}
	}
	return r, err
}

// Add implements [backend.Sockets].
func (d *Device) Add(rules []flow.Rule) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, r := range rules {
		for _, e := range d.bound[r].endpoints {
			e.readers++
			if e.readers == 1 {
				e.start()
			}
		}
	}
	return nil
}

// Remove implements [backend.Sockets]. It returns once what the sockets held is
// in the tiles' queues.
func (d *Device) Remove(rules []flow.Rule) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	var stopping []*endpoint
	for _, r := range rules {
		for _, e := range d.bound[r].endpoints {
			e.readers--
			if e.readers == 0 {
				e.stop()
				stopping = append(stopping, e)
			}
		}
	}
	for _, e := range stopping {
		e.reading.Wait()
	}
	return nil
}

// Release implements [backend.Sockets].
func (d *Device) Release(rules []flow.Rule) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.release(rules)
}

func (d *Device) release(rules []flow.Rule) {
	for _, r := range rules {
		b := d.bound[r]
		b.times--
		if b.times == 0 {
			delete(d.bound, r)
			d.letGo(b.endpoints)
		}
	}
}

// Queues implements [backend.Sockets].
func (d *Device) Queues(tile int) []backend.Queue { return []backend.Queue{d.queues[tile]} }

// KernelSender implements [backend.Sockets].
func (d *Device) KernelSender(int) backend.KernelSender { return &sender{device: d} }

// AskForTrafficClass implements [backend.Sockets].
func (*Device) AskForTrafficClass() error {
	return fmt.Errorf("reading DSCP on the portable back end: %w", errors.ErrUnsupported)
}

// Info implements [backend.Sockets].
func (*Device) Info() backend.Info {
	return backend.Info{Features: map[string]string{"system": runtime.GOOS, "destination_addresses": strconv.FormatBool(knowsDestinations)}}
}

// Buffer implements [backend.Sockets]. It gives the size of each tile's queue.
func (d *Device) Buffer() (asked, granted int) { return d.opts.ReceiveBuffer, d.opts.ReceiveBuffer }

// Drops implements [backend.Sockets]. It has what found a tile's queue full. Package
// net does not tell what a socket itself dropped.
func (d *Device) Drops(total *drop.Counts) {
	for _, q := range d.queues {
		total[drop.SocketBuffer] += q.dropped.Load()
	}
}

// Close implements [backend.Sockets].
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, b := range d.bound {
		d.letGo(b.endpoints)
	}
	clear(d.bound)
	var errs []error
	for _, conn := range d.spares {
		if conn != nil {
			errs = append(errs, conn.Close())
		}
	}
	for _, q := range d.queues {
		errs = append(errs, q.close())
	}
	return errors.Join(errs...)
}
