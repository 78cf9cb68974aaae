// Package udp forwards payloads to collectors, through kernel sockets or the tiles' own rings.
package udp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/probe"
	"github.com/millrace-io/millrace/internal/app/output/resolve"
)

// Kind is the output udp.
var Kind = kind.Kind{
	Name: "udp", Form: "udp:HOST:PORT[+HOST:PORT...]", Queued: true,
	Events: []string{nameUnresolved, nameResolved, nameMoved, loopStopped, loopEnded, memberDown, memberUp},
	New:    func() kind.Config { return &config{ttl: defaultTTL} },
}

const (
	maxPool    = 256
	defaultTTL = -1 // the kernel's
	dscpKeep   = -1
	minMTU     = 1280 // IPv6's
)

type config struct {
	destinations []kind.Destination // in the order of their texts
	keepSource   bool
	ttl          int
	link         string
	bypass       bool
	dscp         int
	mtu          int
	probe        probe.Method
	failover     bool
}

func (c *config) Options() []kind.Option {
	return []kind.Option{
		kind.Flag("keep-source", &c.keepSource),
		kind.Number("ttl", &c.ttl, 0, 255),
		kind.Text("interface", "IF", &c.link),
		kind.Flag("bypass", &c.bypass),
		kind.NewOption("dscp", "N|keep", &c.dscp, parseDSCP, formatDSCP),
		kind.Number("mtu", &c.mtu, minMTU, 65535),
		kind.NewOption("probe", "tcp:PORT|http:PORT/PATH", &c.probe, probe.Parse, probe.Method.String),
		kind.Flag("failover", &c.failover),
	}
}

func parseDSCP(text string) (int, error) {
	if text == "keep" {
		return dscpKeep, nil
	}
	dscp, err := kind.ParseNumber(text, 0, 63)
	if err != nil {
		return 0, fmt.Errorf("%w, or keep", err)
	}
	return dscp, nil
}

func formatDSCP(dscp int) string {
	if dscp == dscpKeep {
		return "keep"
	}
	return strconv.Itoa(dscp)
}

func (c *config) probed() bool { return c.probe != probe.Method{} }

func (c *config) Parse(target string) (kind.Description, error) {
	pool := strings.Split(target, "+")
	if len(pool) > maxPool {
		return kind.Description{}, fmt.Errorf("a pool holds at most %d destinations", maxPool)
	}
	if c.failover && !c.probed() {
		return kind.Description{}, errors.New("failover needs probe=tcp:PORT or probe=http:PORT/PATH, to tell who is down")
	}
	mayReopen, needsRaw := c.link != "", c.keepSource
	for i, text := range pool {
		d, err := c.parseDestination(text)
		if err != nil {
			return kind.Description{}, err
		}
		pool[i] = textOf(d)
		if slices.Contains(c.destinations, d) {
			return kind.Description{}, fmt.Errorf("%s is in the pool twice", pool[i])
		}
		c.destinations = append(c.destinations, d)
		addr, static := resolve.Static(d.Host)
		mayReopen = mayReopen || !static
		needsRaw = needsRaw || c.mtu != 0 && !addr.Is4() // to make fragments
	}
	slices.Sort(pool)
	slices.SortFunc(c.destinations, func(a, b kind.Destination) int { return strings.Compare(textOf(a), textOf(b)) })
	return kind.Description{
		Target: strings.Join(pool, "+"), Destinations: c.destinations,
		NeedsNetRaw: needsRaw, KeepsNetRaw: needsRaw && mayReopen,
	}, nil
}

func textOf(d kind.Destination) string { return net.JoinHostPort(d.Host, strconv.Itoa(int(d.Port))) }

// parseDestination reads HOST:PORT, and gives the host its one spelling.
func (c *config) parseDestination(text string) (kind.Destination, error) {
	host, portText, err := net.SplitHostPort(text)
	if err != nil || host == "" {
		return kind.Destination{}, errors.New("want udp:HOST:PORT, such as udp:127.0.0.1:2055 or udp:[::1]:2055")
	}
	port, err := kind.ParseNumber(portText, 1, 65535)
	if err != nil {
		return kind.Destination{}, fmt.Errorf("port %q: %w", portText, err)
	}
	host, err = c.parseHost(host)
	return kind.Destination{Host: host, Port: uint16(port), KeepSource: c.keepSource}, err
}

func (c *config) parseHost(host string) (string, error) {
	addr, err := netip.ParseAddr(host)
	addr = addr.Unmap()
	switch {
	case err != nil && !resolve.IsName(host):
		return "", fmt.Errorf("%q is neither an address nor a host name", host)
	case err != nil:
		return strings.ToLower(host), nil
	case addr.Zone() != "":
		return "", fmt.Errorf("write %%%s as the option interface=%[1]s", addr.Zone())
	}
	return addr.String(), c.checkAddress(addr)
}

// checkAddress reports why the options cannot work with an address.
func (c *config) checkAddress(addr netip.Addr) error {
	switch {
	case c.ttl == 0 && !addr.IsMulticast():
		return errors.New("ttl=0 keeps multicast on this host; a unicast destination needs 1 or more")
	case c.probed() && addr.IsMulticast():
		return errors.New("a multicast group cannot be probed; leave out probe=")
	case c.link != "":
		return nil
	case addr.Is6() && (addr.IsLinkLocalUnicast() || addr.IsLinkLocalMulticast() || addr.IsInterfaceLocalMulticast()):
		return fmt.Errorf("%v is link-local; add interface=IF", addr)
	case c.keepSource && addr.IsMulticast():
		return errors.New("keep-source to a multicast group needs interface=IF")
	}
	return nil
}
