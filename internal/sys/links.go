package sys

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"

	"github.com/jsimonetti/rtnetlink/v2"
	"github.com/jsimonetti/rtnetlink/v2/driver"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

func (Linux) Links() ([]Link, error) {
	conn, err := rtnetlink.Dial(nil)
	if err != nil {
		return nil, fmt.Errorf("listing interfaces: %w", err)
	}
	defer conn.Close()
	messages, err := conn.Link.List()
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
		if m.Attributes != nil {
			links = append(links, linkOf(m, prefixes[m.Index]))
		}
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

func linkOf(m rtnetlink.LinkMessage, addrs []netip.Prefix) Link {
	a := m.Attributes
	l := Link{
		Index: int(m.Index), Name: a.Name, MTU: int(a.MTU), Addrs: addrs,
		Up: m.Flags&unix.IFF_UP != 0, Carrier: m.Flags&unix.IFF_LOWER_UP != 0,
		Ethernet: m.Type == unix.ARPHRD_ETHER, Loopback: m.Flags&unix.IFF_LOOPBACK != 0,
	}
	copy(l.MAC[:], a.Address)
	if a.Master != nil {
		l.Master = int(*a.Master)
	}
	if a.Info != nil {
		l.Kind = a.Info.Kind
		if vlan, ok := a.Info.Data.(*driver.Vlan); ok && vlan.ID != nil {
			l.VLAN, l.Parent = *vlan.ID, int(a.Type) // the library's name for IFLA_LINK
		}
	}
	return l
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
