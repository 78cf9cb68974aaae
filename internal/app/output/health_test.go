package output

import (
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
)

func TestFailoverMovesOnlyADeadMembersExporters(t *testing.T) {
	t.Parallel()
	if !testutil.Isolate(t) {
		return
	}
	const pool = "udp:127.0.0.1:1+127.0.0.2:1+127.0.0.3:1,keep-source,probe=tcp:2"
	const exporters = 60
	hosts := []string{"127.0.0.1", "127.0.0.2", "127.0.0.3"}
	var collectors []*net.UDPConn
	var listeners []net.Listener
	for _, host := range hosts {
		collectors = append(collectors, listen(t, host+":1"))
		listeners = append(listeners, testutil.Must(net.Listen("tcp", host+":2")))
	}
	var frames [][]byte
	for i := range exporters {
		frames = append(frames, testframe.Spec{Src: netip.AddrPortFrom(exporter(i), 1), Payload: []byte{byte(i)}}.Build())
	}
	// owners returns the member that each exporter's datagram reaches.
	owners := func(out Output) (owners [exporters]int) {
		before := out.Stats()
		give(t, out, frames...)
		after := settled(t, out)
		for m, host := range hosts {
			for range after.Parts[host+":1"].Sent - before.Parts[host+":1"].Sent {
				var b [1]byte
				testutil.Must(collectors[m].Read(b[:]))
				owners[b[0]] = m
			}
		}
		return owners
	}
	awaitUp := func(out Output, want ...bool) {
		testutil.Eventually(t, "the probes", func() bool {
			parts := out.Stats().Parts
			return slices.EqualFunc(hosts, want, func(host string, up bool) bool { return *parts[host+":1"].Up == up })
		})
	}
	var downs atomic.Int32
	env := Env{Group: new(Group)}
	steady := open(t, pool, env)
	env.Event = func(kind string) {
		if kind == "member_down" {
			downs.Add(1)
		}
	}
	out := open(t, pool+",failover", env)
	healthy := owners(out)

	listeners[1].Close()
	awaitUp(out, true, false, true)
	awaitUp(steady, true, false, true)
	moved := owners(out)
	for i, m := range moved {
		if m == 1 || healthy[i] != 1 && m != healthy[i] {
			t.Errorf("exporter %d went from member %d to %d", i, healthy[i], m)
		}
	}
	if owners(steady) != healthy || downs.Load() != 1 {
		t.Errorf("exporters moved without failover, or there were %d events", downs.Load())
	}
	successor := open(t, pool+",failover,ttl=9", env)
	if *successor.Stats().Parts["127.0.0.2:1"].Up || owners(successor) != moved {
		t.Error("an output that replaces another does not know who is down")
	}

	listeners[0].Close()
	listeners[2].Close()
	awaitUp(out, false, false, false)
	if owners(out) != healthy {
		t.Error("with every member down, exporters are not with their own")
	}

	for _, host := range hosts {
		defer testutil.Must(net.Listen("tcp", host+":2")).Close()
	}
	awaitUp(out, true, true, true)
	if owners(out) != healthy {
		t.Error("the exporters did not come back")
	}
}
