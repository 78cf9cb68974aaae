//go:build linux

package route

import (
	"net"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
)

func TestAGroupWithALocalListenerGoesThroughTheKernel(t *testing.T) {
	r := isolated(t)
	if r == nil {
		return
	}
	r.sh("ip route add 239.0.0.0/8 dev " + testutil.HostLink)
	link := testutil.Must(net.InterfaceByName(testutil.HostLink))
	for group, mac := range map[string]string{"239.1.2.3": "01:00:5e:01:02:03", "ff05::9": "33:33:00:00:00:09"} {
		dst := port7000(group)
		r.sendsTo(dst, mac)
		listener := testutil.Must(net.ListenMulticastUDP("udp", link, net.UDPAddrFromAddrPort(dst)))
		r.sendsTo(dst, "")
		r.must(listener.Close())
		r.sendsTo(dst, mac)
	}
}
