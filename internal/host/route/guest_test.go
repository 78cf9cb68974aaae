//go:build guest

// These tests need a kernel with the modules 8021q, ip_gre, ip6_gre and bonding.

package route

import (
	"bytes"
	"fmt"
	"net"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// both makes a device at each end. In the command, $link is that end's
// interface, and $me and $you are the last parts of the two ends' addresses.
func (r *rig) both(name string, network int, command string) {
	command = fmt.Sprintf("ip link add %[1]s %[3]s && ip address add 198.19.%[2]d.$me/24 dev %[1]s && ip address add fd09:%[2]d::$me/64 dev %[1]s nodad && ip link set %[1]s up", name, network, command)
	r.sh("link=eth0 me=2 you=1; " + command)
	r.peer.Sh("link=wire me=1 you=2; " + command)
}

// matchesKernel compares our frame with the kernel's, but for the IPv4
// identification, the checksums that depend on it, and the IPv6 flow label.
func (r *rig) matchesKernel(addr string) {
	r.Helper()
	const everything = unix.ETH_P_ALL << 8
	link, err := net.InterfaceByName(testutil.HostLink)
	r.must(err)
	tap, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK, 0)
	r.must(err)
	defer unix.Close(tap)
	r.must(unix.Bind(tap, &unix.SockaddrLinklayer{Ifindex: link.Index, Protocol: everything}))
	payload, theirs := []byte("to be compared with ours"), make([]byte, 2000)
	_, err = r.kernel.WriteToUDPAddrPort(payload, port7000(addr))
	r.must(err)
	testutil.Eventually(r, "the kernel's frame", func() bool {
		n, _ := unix.Read(tap, theirs[:cap(theirs)])
		theirs = theirs[:max(n, 0)]
		return bytes.HasSuffix(theirs, payload)
	})
	spec, _ := r.resolve(addr)
	template := new(header.Template)
	template.Set(&spec)
	ours := frameOf(template, payload)
	for _, frame := range [][]byte{ours, theirs} {
		var h packet.Headers
		h.Parse(frame)
		for _, ip := range []packet.IP{h.Outer, h.Inner} {
			if b := frame[ip.At:]; ip.V6 {
				b[1], b[2], b[3] = b[1]&0xf0, 0, 0
			} else {
				b[4], b[5], b[10], b[11] = 0, 0, 0, 0
			}
		}
		if spec.Tunnel.Checksum {
			clear(frame[h.Outer.Next+4:][:2])
		}
	}
	if !bytes.Equal(ours, theirs) {
		r.Errorf("%s:\nours   %x\ntheirs %x", addr, ours, theirs)
	}
}

func TestGuestDevices(t *testing.T) {
	r := isolated(t)
	if r == nil {
		return
	}
	testutil.NeedTool(t, "ethtool")
	r.sh("ethtool -K eth0 tx off txvlan off tx-vlan-stag-hw-insert off") // so that the kernel's frames are complete
	for i, command := range []string{
		"link $link mtu 1496 type vlan proto 802.1ad id 100", // a packet socket allows no room for such a tag
		"link d0 mtu 1492 type vlan id 200 egress-qos-map 0:5",
		"type gre local 198.18.0.$me remote 198.18.0.$you",
		"type gre remote 198.19.0.$you key 7 csum ttl 9 tos 0x28",
		"type ip6gre local fd00::$me remote fd00::$you",
		"type ip6gre local fd00::$me remote fd00::$you key 8 csum encaplimit none hoplimit 9 tclass 0x28",
	} {
		r.both(fmt.Sprint("d", i), i, command)
		for _, dst := range []string{"198.19.%d.1", "fd09:%d::1"} {
			r.flows(fmt.Sprintf(dst, i))
			r.matchesKernel(fmt.Sprintf(dst, i))
		}
	}
	r.sh("ip link set d2 type gre local 198.18.0.2 remote 198.18.0.1 oseq")
	r.sendsTo(port7000("198.19.2.1"), "")
}

func TestGuestBond(t *testing.T) {
	r := isolated(t)
	if r == nil {
		return
	}
	r.sh(`ip link add bond type bond mode active-backup && ip address flush eth0 && ip link set eth0 down && ip link set eth0 master bond &&
		ip link add spare type veth peer name spare2 && ip link set spare2 up && ip link set spare master bond &&
		ip address add 198.18.0.2/24 dev bond && ip link set bond up`)
	r.open("eth0", "bond")
	r.flows(testutil.PeerIP4)
	r.sh("ip link set bond type bond active_slave spare")
	r.sendsTo(port7000(testutil.PeerIP4), "")
}
