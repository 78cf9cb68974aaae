//go:build linux

package route

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/jsimonetti/rtnetlink/v2"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/host/rtnl"
	"github.com/millrace-io/millrace/internal/wire/header"
)

var native, be = binary.NativeEndian, binary.BigEndian

// A config is all that routing depends on besides routes and neighbours.
type config struct {
	links           map[int]*host.Link
	physical, named *host.Link // only a name if the interface has gone
	ttl4            uint8
	portsMatter     bool // a policy rule or the multipath hash looks at ports
	rulesSeeGRE     bool // a policy rule picks out GRE, which a query cannot name
}

func newConfig(links []host.Link, physical, named string) *config {
	c := &config{links: map[int]*host.Link{}, physical: &host.Link{Name: physical}, named: &host.Link{Name: named}}
	for i := range links {
		l := &links[i]
		c.links[l.Index] = l
		if l.Name == physical {
			c.physical = l
		}
		if l.Name == named {
			c.named = l
		}
	}
	return c
}

// Own returns what replies need to know of the named interface. Its own
// addresses come first, then those of the other devices whose packets may arrive
// on the physical one: VLANs, a bond, and GRE tunnels.
func Own(links []host.Link, physical, named string) *header.Own {
	c := newConfig(links, physical, named)
	own := &header.Own{Index: int32(c.named.Index), MAC: c.named.MAC, MTU: c.named.MTU, Addrs: slices.Clone(c.named.Addrs)}
	for i := range links {
		l := &links[i]
		if _, err := c.tagsFor(l); l != c.named && (err == nil || l.GRE != nil) {
			own.Addrs = append(own.Addrs, l.Addrs...)
		}
	}
	return own
}

func loadConfig(conn host.Netlink, links []host.Link, physical, named string) (c *config, err error) {
	c = newConfig(links, physical, named)
	if c.ttl4, err = defaultTTL(); err != nil {
		return nil, fmt.Errorf("reading the default TTL: %w", err)
	}
	c.portsMatter = multipathMayHashPorts(os.DirFS("/proc/sys/net"))
	return c, c.loadRules(conn)
}

// defaultTTL asks a socket, since a sandbox may hide /proc/sys.
func defaultTTL() (uint8, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	ttl, err := unix.GetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TTL)
	return uint8(ttl), err
}

// multipathMayHashPorts says yes where it cannot tell: that costs more
// questions to the kernel, but never a wrong route.
func multipathMayHashPorts(sysctls fs.FS) bool {
	if _, err := fs.Stat(sysctls, "ipv4"); err != nil {
		return true
	}
	for _, family := range []string{"ipv4", "ipv6"} {
		policy, err := fs.ReadFile(sysctls, family+"/fib_multipath_hash_policy")
		if !errors.Is(err, fs.ErrNotExist) && strings.TrimSpace(string(policy)) != "0" {
			return true
		}
	}
	return false
}

func running(l *host.Link) bool { return l.Up && l.Carrier }

func (c *config) loadRules(conn host.Netlink) error {
	// A rule's fixed header has the layout of a route's.
	messages, err := rtnl.Dump(conn, unix.RTM_GETRULE, &rtnetlink.RouteMessage{}, nil)
	if err != nil && !errors.Is(err, unix.EOPNOTSUPP) {
		return fmt.Errorf("listing policy rules: %w", err)
	}
	for _, m := range messages {
		a := rtnl.ParseAttrs(m.Data, unix.SizeofRtMsg)
		c.portsMatter = c.portsMatter || a.Has(unix.FRA_SPORT_RANGE) || a.Has(unix.FRA_DPORT_RANGE)
		c.rulesSeeGRE = c.rulesSeeGRE || a.U8(unix.FRA_IP_PROTO) == unix.IPPROTO_GRE
	}
	return nil
}

// tagsFor returns the tags that a device's frames have gained when they reach
// the physical interface, or an error if they never do.
func (c *config) tagsFor(egress *host.Link) (tags [2]header.Tag, err error) {
	for l := egress; l != c.physical && !c.isPortOf(l); l = c.links[l.Parent] {
		switch {
		case l.Kind != "vlan" || c.links[l.Parent] == nil:
			return tags, fmt.Errorf("the route leaves by %s, not by %s", egress.Name, c.physical.Name)
		case tags[1].TPID != 0:
			return tags, fmt.Errorf("%s adds more than two VLAN tags", egress.Name)
		}
		tags = [2]header.Tag{{TPID: l.VLANProtocol, TCI: l.VLAN | uint16(l.VLANPriority)<<13}, tags[0]}
	}
	return tags, nil
}

// isPortOf reports whether l hands its frames to the physical interface as they
// are. A Hyper-V interface has no kind; a bridge would choose among its ports.
func (c *config) isPortOf(l *host.Link) bool {
	return c.physical.Master == l.Index && (l.Kind == "bond" || l.Kind == "")
}

// linkIndex returns the interface that a flow names, or that its link-local
// destination is on. It is 0 if routing chooses.
func (c *config) linkIndex(f flow) (int, error) {
	dst := f.dst.Addr()
	zone := dst.Zone()
	switch {
	case f.link != "":
		zone = f.link
	case dst.Is4() || !dst.IsLinkLocalUnicast() && !dst.IsLinkLocalMulticast():
		return 0, nil
	case zone == "":
		return c.named.Index, nil
	}
	for _, l := range c.links {
		if l.Name == zone || strconv.Itoa(l.Index) == zone {
			return l.Index, nil
		}
	}
	return 0, fmt.Errorf("%w: %q", host.ErrNoLink, zone)
}
