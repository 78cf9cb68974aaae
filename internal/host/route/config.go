package route

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/jsimonetti/rtnetlink/v2"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/wire/header"
)

// A config is all that routing depends on besides routes and neighbours.
type config struct {
	links           map[uint32]*link
	physical, named *link // an empty link if the interface has gone
	own             *header.Own
	ttl4            uint8
	portsMatter     bool // a policy rule or the multipath hash looks at ports
	rulesSeeGRE     bool // a policy rule picks out GRE, which a query cannot name
}

type link struct {
	name, kind            string
	index, parent, master uint32
	mac                   [6]byte
	mtu, mtu6             int
	ttl6                  uint8
	ethernet, running     bool
	foreign               bool // its parent, or its tunnel's route, is in another namespace
	standby               bool // a bond's port that must not send
	tag                   header.Tag
	gre                   attrs
}

func loadConfig(conn host.Netlink, physical, named string) (*config, error) {
	messages, err := execute(conn, unix.RTM_GETLINK, netlink.Dump, &rtnetlink.LinkMessage{}, nil)
	if err != nil {
		return nil, fmt.Errorf("listing interfaces: %w", err)
	}
	c := &config{links: map[uint32]*link{}, physical: &link{name: physical}, named: &link{name: named}}
	for _, m := range messages {
		l := parseLink(m.Data)
		if c.links[l.index] = l; l.name == physical {
			c.physical = l
		}
		if l.name == named {
			c.named = l
		}
	}
	c.ttl4 = uint8(sysctl("ipv4/ip_default_ttl"))
	c.portsMatter = sysctl("ipv4/fib_multipath_hash_policy")|sysctl("ipv6/fib_multipath_hash_policy") != 0
	return c, errors.Join(c.loadOwn(conn), c.loadRules(conn))
}

// sysctl returns 0 for a setting that this kernel lacks.
func sysctl(name string) int {
	text, _ := os.ReadFile("/proc/sys/net/" + name)
	n, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return n
}

func parseLink(b []byte) *link {
	if len(b) < unix.SizeofIfInfomsg {
		return &link{}
	}
	a := parseAttrs(b, unix.SizeofIfInfomsg)
	info := a.nested(unix.IFLA_LINKINFO)
	const running = unix.IFF_UP | unix.IFF_LOWER_UP
	l := &link{
		name: a.text(unix.IFLA_IFNAME), kind: info.text(unix.IFLA_INFO_KIND),
		index: native.Uint32(b[4:]), parent: a.u32(unix.IFLA_LINK), master: a.u32(unix.IFLA_MASTER),
		mac: [6]byte(a.bytes(unix.IFLA_ADDRESS, 0, 6)), mtu: int(a.u32(unix.IFLA_MTU)),
		ethernet: native.Uint16(b[2:]) == unix.ARPHRD_ETHER, running: native.Uint32(b[8:])&running == running,
		foreign: a.has(unix.IFLA_LINK_NETNSID),
		standby: info.text(unix.IFLA_INFO_SLAVE_KIND) == "bond" && info.nested(unix.IFLA_INFO_SLAVE_DATA).u8(unix.IFLA_BOND_SLAVE_STATE) != 0,
	}
	const devconfHopLimit, devconfMTU = 1, 2 // linux/ipv6.h
	inet6 := a.nested(unix.IFLA_AF_SPEC).nested(unix.AF_INET6)
	l.ttl6 = uint8(native.Uint32(inet6.bytes(unix.IFLA_INET6_CONF, 4*devconfHopLimit, 4)))
	l.mtu6 = cmp.Or(int(native.Uint32(inet6.bytes(unix.IFLA_INET6_CONF, 4*devconfMTU, 4))), l.mtu)
	switch data := info.nested(unix.IFLA_INFO_DATA); l.kind {
	case "vlan":
		l.tag = header.Tag{TPID: be.Uint16(data.bytes(unix.IFLA_VLAN_PROTOCOL, 0, 2)), TCI: native.Uint16(data.bytes(unix.IFLA_VLAN_ID, 0, 2))}
		l.tag.TCI |= priorityOfZero(data[unix.IFLA_VLAN_EGRESS_QOS]) << 13
	case "gre", "ip6gre":
		l.gre = data
	}
	return l
}

// priorityOfZero returns what a VLAN's egress map makes of priority 0.
func priorityOfZero(egressMap []byte) uint16 {
	mappings, _ := netlink.UnmarshalAttributes(egressMap)
	for _, m := range mappings {
		if len(m.Data) == 8 && native.Uint32(m.Data) == 0 {
			return uint16(native.Uint32(m.Data[4:]) & 7)
		}
	}
	return 0
}

// loadOwn lists the addresses of the named interface, then those of the other
// devices whose packets may arrive on the port.
func (c *config) loadOwn(conn host.Netlink) error {
	messages, err := execute(conn, unix.RTM_GETADDR, netlink.Dump, &rtnetlink.AddressMessage{}, nil)
	if err != nil {
		return fmt.Errorf("listing addresses: %w", err)
	}
	c.own = &header.Own{MAC: c.named.mac, MTU: c.named.mtu}
	var others []netip.Prefix
	for _, m := range messages {
		var a rtnetlink.AddressMessage
		if a.UnmarshalBinary(m.Data) != nil || a.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) != 0 || c.links[a.Index] == nil {
			continue
		}
		l, found := c.links[a.Index], parseAttrs(m.Data, unix.SizeofIfAddrmsg)
		prefix := netip.PrefixFrom(cmp.Or(found.addr(unix.IFA_LOCAL), found.addr(unix.IFA_ADDRESS)), int(a.PrefixLength))
		if l == c.named {
			c.own.Addrs = append(c.own.Addrs, prefix)
		} else if _, err := c.tagsFor(l); err == nil || l.gre != nil {
			others = append(others, prefix)
		}
	}
	c.own.Addrs = append(c.own.Addrs, others...)
	return nil
}

func (c *config) loadRules(conn host.Netlink) error {
	// A rule's fixed header has the layout of a route's.
	messages, err := execute(conn, unix.RTM_GETRULE, netlink.Dump, &rtnetlink.RouteMessage{}, nil)
	if err != nil && !errors.Is(err, unix.EOPNOTSUPP) {
		return fmt.Errorf("listing policy rules: %w", err)
	}
	for _, m := range messages {
		a := parseAttrs(m.Data, unix.SizeofRtMsg)
		c.portsMatter = c.portsMatter || a.has(unix.FRA_SPORT_RANGE) || a.has(unix.FRA_DPORT_RANGE)
		c.rulesSeeGRE = c.rulesSeeGRE || a.u8(unix.FRA_IP_PROTO) == unix.IPPROTO_GRE
	}
	return nil
}

// tagsFor returns the tags that a device's frames have gained when they reach
// the physical interface, or an error if they never do.
func (c *config) tagsFor(egress *link) (tags [2]header.Tag, err error) {
	for l := egress; l != c.physical && !c.isPortOf(l); l = c.links[l.parent] {
		switch {
		case l.kind != "vlan" || l.foreign || c.links[l.parent] == nil:
			return tags, fmt.Errorf("the route leaves by %s, not by %s", egress.name, c.physical.name)
		case tags[1].TPID != 0:
			return tags, fmt.Errorf("%s adds more than two VLAN tags", egress.name)
		}
		tags = [2]header.Tag{l.tag, tags[0]}
	}
	return tags, nil
}

// isPortOf reports whether l hands its frames to the physical interface as they
// are. A Hyper-V interface has no kind; a bridge would choose among its ports.
func (c *config) isPortOf(l *link) bool {
	return c.physical.master == l.index && (l.kind == "bond" || l.kind == "")
}

// zoneIndex returns the interface that a link-local destination is on.
func (c *config) zoneIndex(dst netip.Addr) (uint32, error) {
	zone := dst.Zone()
	switch {
	case dst.Is4() || !dst.IsLinkLocalUnicast() && !dst.IsLinkLocalMulticast():
		return 0, nil
	case zone == "":
		return c.named.index, nil
	}
	for _, l := range c.links {
		if l.name == zone || strconv.Itoa(int(l.index)) == zone {
			return l.index, nil
		}
	}
	return 0, fmt.Errorf("%w: %q", host.ErrNoLink, zone)
}
