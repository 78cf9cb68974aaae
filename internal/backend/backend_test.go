package backend

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/host"
)

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

var links = []host.Link{
	{Index: 1, Name: "lo", Loopback: true, Addrs: prefixes("127.0.0.1/8", "::1/128", "198.18.9.9/32")},
	{Index: 2, Name: "eth0", MAC: [6]byte{2, 5: 2}, Master: 5, Addrs: prefixes("fd00::2/64")},
	{Index: 3, Name: "eth0.7", MAC: [6]byte{2, 5: 2}, Parent: 2, VLAN: 7, Addrs: prefixes("198.18.7.2/24")},
	{Index: 4, Name: "eth0.7.8", MAC: [6]byte{2, 5: 2}, Parent: 3, VLAN: 8, Addrs: prefixes("198.18.8.2/24", "198.18.9.9/32")},
	{Index: 5, Name: "br0", Addrs: prefixes("198.18.5.2/24")},
	{Index: 6, Name: "eth1", Addrs: prefixes("198.18.6.2/24")},
}

func TestScopeHasTheAddressesAbove(t *testing.T) {
	for i, want := range map[int]string{
		1: "0 [198.18.5.2 198.18.7.2 198.18.8.2 198.18.9.9 fd00::2]",
		2: "7 [198.18.7.2 198.18.8.2 198.18.9.9]",
		3: "7 [198.18.8.2 198.18.9.9]",
	} {
		s := NewScope(links, links[i], false)
		if got := fmt.Sprint(s.VLAN, s.Addrs); got != want || !s.Equal(NewScope(links, links[i], false)) || s.Equal(NewScope(links, links[i], true)) {
			t.Errorf("%s: got %s, want %s", links[i].Name, got, want)
		}
	}
}

func TestTargets(t *testing.T) {
	const own = "02:00:00:00:00:02 "
	for _, c := range []struct {
		rule        string
		promiscuous bool
		want        string
	}{
		{"udp:1", false, own + "198.18.0.2, " + own + "fd00::2"},
		{"udp:[::]:1", false, own + "fd00::2"},
		{"udp:1,src=198.19.0.0/16", false, own + "198.18.0.2 from 198.19.0.0/16"},
		{"gre,src=fd01::/16", false, own + "fd00::2 from fd01::/16"},
		{"gre/udp:198.19.0.1:1,src=198.19.0.0/16", false, own + "198.18.0.2, " + own + "fd00::2"},
		{"udp:239.255.1.2:1", false, "01:00:5e:7f:01:02 239.255.1.2"},
		{"udp:[ff02::1:3]:1", false, "33:33:00:01:00:03 ff02::1:3"},
		{"udp:255.255.255.255:1", false, "ff:ff:ff:ff:ff:ff 255.255.255.255"},
		{"udp:0.0.0.0:1", true, "00:00:00:00:00:00 invalid IP"},
		{"udp:198.19.0.1:1", true, "00:00:00:00:00:00 198.19.0.1"},
	} {
		rule, err := flow.Parse(c.rule)
		if err != nil {
			t.Fatal(err)
		}
		link := host.Link{Index: 1, MAC: [6]byte{2, 5: 2}, Addrs: prefixes("198.18.0.2/24", "fd00::2/64")}
		var got []string
		for _, target := range NewScope(nil, link, c.promiscuous).Targets(rule) {
			text := fmt.Sprint(net.HardwareAddr(target.MAC[:]), target.Dst)
			if target.Src.IsValid() {
				text += " from " + target.Src.String()
			}
			got = append(got, text)
		}
		if strings.Join(got, ", ") != c.want {
			t.Errorf("%s: got %q, want %q", c.rule, got, c.want)
		}
	}
}

func TestFramesTakeAnOddNumberOfCacheLines(t *testing.T) {
	for mtu := 68; mtu <= 65535; mtu++ {
		room := FrameRoom(mtu)
		if stride := FrameStride(room); room < mtu+22 || stride < room || stride >= room+128 || stride%128 != 64 {
			t.Fatalf("MTU %d: room %d and stride %d", mtu, room, stride)
		}
	}
}
