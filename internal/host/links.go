package host

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"

	"github.com/jsimonetti/rtnetlink/v2"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

func (Linux) Links() ([]Link, error) {
	conn, err := rtnetlink.Dial(nil)
	if err != nil {
		return nil, fmt.Errorf("listing interfaces: %w", err)
	}
	defer conn.Close()
	messages, err := dumpLinks()
	if err != nil {
		return nil, fmt.Errorf("listing interfaces: %w", err)
	}
	addresses, err := conn.Address.List()
	if err != nil {
		return nil, fmt.Errorf("listing addresses: %w", err)
	}
	prefixes := map[uint32][]netip.Prefix{}
	for _, m := range addresses {
		if p, ok := prefixOf(m); ok {
			prefixes[m.Index] = append(prefixes[m.Index], p)
		}
	}
	var links []Link
	for _, m := range messages {
		l, err := parseLink(m.Data)
		if err != nil {
			return nil, fmt.Errorf("listing interfaces: %w", err)
		}
		l.Addrs = prefixes[uint32(l.Index)]
		links = append(links, l)
	}
	return links, nil
}

func prefixOf(m rtnetlink.AddressMessage) (netip.Prefix, bool) {
	if m.Attributes == nil {
		return netip.Prefix{}, false
	}
	ip := m.Attributes.Local // with a peer, Address is the peer's
	if ip == nil {
		ip = m.Attributes.Address
	}
	addr, ok := netip.AddrFromSlice(ip)
	return netip.PrefixFrom(addr.Unmap(), int(m.PrefixLength)), ok
}

func dumpLinks() ([]netlink.Message, error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return conn.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.RTM_GETLINK, Flags: netlink.Request | netlink.Dump}, Data: make([]byte, unix.SizeofIfInfomsg),
	})
}

// parseLink does not use package rtnetlink, which stumbles over a VLAN's flags
// and does not say when a parent's index is another namespace's.
func parseLink(data []byte) (l Link, err error) {
	if len(data) < unix.SizeofIfInfomsg {
		return l, errors.New("a link's message is too short")
	}
	kind, flags := binary.NativeEndian.Uint16(data[2:]), binary.NativeEndian.Uint32(data[8:])
	l = Link{
		Index: int(binary.NativeEndian.Uint32(data[4:])), Ethernet: kind == unix.ARPHRD_ETHER,
		Up: flags&unix.IFF_UP != 0, Carrier: flags&unix.IFF_LOWER_UP != 0, Loopback: flags&unix.IFF_LOOPBACK != 0,
	}
	d, err := netlink.NewAttributeDecoder(data[unix.SizeofIfInfomsg:])
	if err != nil {
		return l, err
	}
	parentIsHere := true
	for d.Next() {
		switch d.Type() {
		case unix.IFLA_IFNAME:
			l.Name = d.String()
		case unix.IFLA_ADDRESS:
			copy(l.MAC[:], d.Bytes())
		case unix.IFLA_MTU:
			l.MTU = int(d.Uint32())
		case unix.IFLA_MASTER:
			l.Master = int(d.Uint32())
		case unix.IFLA_LINK:
			l.Parent = int(d.Uint32())
		case unix.IFLA_LINK_NETNSID:
			parentIsHere = false
		case unix.IFLA_LINKINFO:
			d.Nested(l.parseKind)
		}
	}
	if l.Kind != "vlan" || !parentIsHere {
		l.Parent = 0
	}
	return l, d.Err()
}

func (l *Link) parseKind(d *netlink.AttributeDecoder) error {
	for d.Next() {
		if d.Type() == unix.IFLA_INFO_KIND {
			l.Kind = d.String()
		} else if d.Type() == unix.IFLA_INFO_DATA && l.Kind == "vlan" {
			d.Nested(func(d *netlink.AttributeDecoder) error {
				for d.Next() {
					if d.Type() == unix.IFLA_VLAN_ID {
						l.VLAN = d.Uint16()
					}
				}
				return d.Err()
			})
		}
	}
	return d.Err()
}

func (Linux) WatchLinks(changed func()) (io.Closer, error) {
	return Watch(unix.RTMGRP_LINK|unix.RTMGRP_IPV4_IFADDR|unix.RTMGRP_IPV6_IFADDR, func([]netlink.Message) { changed() })
}

type watcher struct {
	conn *netlink.Conn
	done chan struct{}
}

// Watch passes the notifications of rtnetlink groups to notify, on a goroutine
// of its own. It passes nil where the kernel had to leave some out.
func Watch(groups uint32, notify func([]netlink.Message)) (io.Closer, error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Groups: groups})
	if err != nil {
		return nil, fmt.Errorf("watching the network's configuration: %w", err)
	}
	w := &watcher{conn, make(chan struct{})}
	go func() {
		defer close(w.done)
		for {
			messages, err := conn.Receive()
			if err != nil && !errors.Is(err, unix.ENOBUFS) {
				return
			}
			notify(messages)
		}
	}()
	return w, nil
}

func (w *watcher) Close() error {
	err := w.conn.Close()
	<-w.done
	return err
}

// ErrNoLink is the error for an interface that does not exist.
var ErrNoLink = errors.New("no such interface")

// LinkByName finds an interface, or names those that exist.
func LinkByName(links []Link, name string) (Link, error) {
	var names []string
	for _, l := range links {
		if l.Name == name {
			return l, nil
		}
		names = append(names, l.Name)
	}
	return Link{}, fmt.Errorf("%w: %q; this host has %s", ErrNoLink, name, strings.Join(names, ", "))
}

// LinkByIndex finds an interface by its index.
func LinkByIndex(links []Link, index int) (Link, bool) {
	for _, l := range links {
		if l.Index == index {
			return l, true
		}
	}
	return Link{}, false
}
