package socket

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/host"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func TestNoGapBetweenWildcardsAndAddresses(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	testutil.NoLeaks(t)
	// The host has the first and the last, so a wildcard gives them sockets of their own.
	targets := []netip.AddrPort{addrPort("127.0.0.1:9000"), addrPort("127.0.0.2:9000"), addrPort("[::1]:9000")}
	coverings := [][]string{
		{"udp:9000"},
		{"udp:0.0.0.0:9000", "udp:[::1]:9000"},
		{"udp:127.0.0.1:9000", "udp:127.0.0.2:9000", "udp:[::1]:9000"},
		{"udp:127.0.0.1:9000", "udp:127.0.0.2:9000", "udp:[::]:9000"},
		{"udp:9000,src=127.0.0.0/8", "udp:9000,src=::1/128"},
	}
	for _, opts := range []Options{{Spread: true}, {Companion: true}, {Spread: true, Companion: true}} {
		r, random := newRig(t, backend.Config{Tiles: 2}, opts), rand.New(rand.NewPCG(7, 8))
		r.steer(coverings[0]...)
		const each = 3000 // few enough for the buffers, however the threads are scheduled
		var finished atomic.Int64
		var senders sync.WaitGroup
		for i, to := range targets {
			conn := bound(t, to.Addr())
			senders.Go(func() {
				defer finished.Add(1)
				for n := range each {
					send(conn, to, 1, binary.BigEndian.AppendUint32(nil, uint32(i*each+n)))
					_ = unix.Nanosleep(&unix.Timespec{Nsec: 1000}, nil) // lets changes in between
				}
			})
		}
		seen := map[uint32]int{}
		drain := func() {
			for _, a := range r.drain() {
				seen[binary.BigEndian.Uint32(a.payload)]++
			}
		}
		for finished.Load() < int64(len(targets)) {
			next := parse(coverings[random.IntN(len(coverings))]...)
			if random.IntN(4) == 0 { // a change that fails elsewhere
				testutil.Check(t, errors.Join(r.Bind(next), r.Add(next), r.Remove(next)))
				r.Release(next)
				continue
			}
			testutil.Check(t, r.change(next, drain))
		}
		senders.Wait()
		testutil.Eventually(t, "every packet", func() bool {
			drain()
			return len(seen)+r.kernelDrops() >= each*len(targets)
		})
		for id, n := range seen {
			if n != 1 {
				t.Fatalf("%+v: packet %d came %d times", opts, id, n)
			}
		}
		if r.kernelDrops() != 0 || r.drops != (drop.Counts{}) {
			t.Errorf("%+v: %d lost in sockets, and %v", opts, r.kernelDrops(), r.drops.Named())
		}
		r.steer()
		if len(r.endpoints)+len(r.sockets) != 0 {
			t.Errorf("%+v: %d endpoints are left", opts, len(r.endpoints))
		}
		testutil.Check(t, r.Close())
	}
}

func TestBroadcastsComeOnceAtEveryStepOfAChange(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	from := inPeer(t, testutil.NewPeer(t, 1), testutil.PeerIP4)
	wildcard, broadcast := parse("udp:9000"), parse("udp:198.18.0.255:9000")
	for i, rules := range [][2][]flow.Rule{{wildcard, broadcast}, {broadcast, wildcard}} {
		r, marker := newRig(t, backend.Config{Tiles: 2}, Options{}), bound(t, addr(testutil.HostIP4))
		old, next := rules[0], rules[1]
		testutil.Check(t, r.change(old, func() {}))
		step := func(err error) {
			testutil.Check(t, err)
			send(from, addrPort("198.18.0.255:9000"), 1, nil)
			send(from, nameOf(marker), 1, nil)
			receive(t, marker)
		}
		step(nil)
		step(r.Bind(next))
		step(r.Add(next))
		step(r.Remove(old))
		r.expect(4)
		r.rules.Store(tableOf(next))
		r.Release(old)
		step(nil)
		r.expect(1)
		if r.kernelDrops() != 0 {
			t.Errorf("change %d: %d lost", i, r.kernelDrops())
		}
		testutil.Check(t, r.Close())
	}
}

func TestRunningOutOfDescriptorsChangesNothing(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	r := newRig(t, backend.Config{Tiles: 2}, Options{})
	r.steer("udp:9000")
	var texts []string
	for i := range 200 {
		texts = append(texts, fmt.Sprintf("udp:127.0.1.%d:9000", i), fmt.Sprintf("udp:%d", 10000+i))
	}
	descriptors := func() int { return len(testutil.Must(os.ReadDir("/proc/self/fd"))) }
	endpoints, before := len(r.endpoints), descriptors()
	var limit unix.Rlimit
	testutil.Check(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	testutil.Check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 300, Max: limit.Max}))
	err := r.try(texts...)
	testutil.Check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	if !errors.Is(err, unix.EMFILE) || len(r.endpoints) != endpoints || len(r.bound) != 1 {
		t.Errorf("%v; %d endpoints became %d", err, endpoints, len(r.endpoints))
	}
	testutil.Eventually(t, "the descriptors to be closed", func() bool { return descriptors() <= before })
	send(bound(t, loopback4), addrPort("127.0.1.1:9000"), 1, nil)
	r.expect(1)
}

func TestStatsDoNotWaitForAChange(t *testing.T) {
	r := newRig(t, backend.Config{}, Options{})
	r.listen(loopback4)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.kernelDrops() != 0 || r.Info().Features["gso"] == "" {
		t.Errorf("%d drops, and %v", r.kernelDrops(), r.Info())
	}
}

// secondLink joins the host to the peer again, by eth1, with 198.18.1.0/24.
func secondLink(t *testing.T, peer *testutil.Peer) {
	peer.Sh(fmt.Sprintf("ip link add wire1 type veth peer name eth1 netns %d && ip address add 198.18.1.1/24 dev wire1 && ip link set wire1 up", os.Getpid()))
	testutil.Sh(t, "ip address add 198.18.1.2/24 dev eth1 && ip link set eth1 up")
}

func TestPacketsGoByTheTableOfTheirInterface(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	peer := testutil.NewPeer(t, 1)
	secondLink(t, peer)
	var first, second atomic.Pointer[classify.Table]
	r := newRig(t, backend.Config{Tiles: 2}, Options{
		Interfaces: []string{"eth0", "eth1"},
		Rules:      map[string]*atomic.Pointer[classify.Table]{"eth0": &first, "eth1": &second},
	})
	r.steer("udp:9000") // which gives the host's addresses sockets that do not ask for the link
	rules := parse("udp:9000,if=eth0", "udp:9000,if=eth1")
	testutil.Check(t, r.change(rules, func() {}))
	first.Store(classify.New([]classify.Entry{{Rule: rules[0], Flow: 5}}))
	second.Store(classify.New([]classify.Entry{{Rule: rules[1], Flow: 6}}))
	r.rules.Store(classify.New(nil))
	from := inPeer(t, peer, "0.0.0.0")
	send(bound(t, loopback4), addrPort("127.0.0.1:9000"), 1, nil)
	for to, want := range map[string]uint16{"198.18.0.2:9000": 5, "198.18.1.2:9000": 6} {
		send(from, addrPort(to), 1, nil)
		if a := r.expect(1)[0]; a.flow != want {
			t.Errorf("to %s: flow %d, want %d", to, a.flow, want)
		}
	}
	if r.drops != (drop.Counts{drop.NoFlow: 1}) {
		t.Errorf("the packet from loopback: %v", r.drops.Named())
	}
}

func TestLinksAboveAnInterfaceShareItsTable(t *testing.T) {
	var first, second atomic.Pointer[classify.Table]
	table := newLinkTable([]host.Link{
		{Index: 1, Name: "lo"}, {Index: 2, Name: "eth0", Master: 5}, {Index: 3, Name: "eth0.7", Parent: 2, VLAN: 7},
		{Index: 4, Name: "eth0.7.8", Parent: 3, VLAN: 8}, {Index: 5, Name: "bond0"}, {Index: 6, Name: "bond0.9", Parent: 5, VLAN: 9},
	}, &Options{
		Interfaces: []string{"eth0", "eth0.7", "gone"},
		Rules:      map[string]*atomic.Pointer[classify.Table]{"eth0": &first, "eth0.7": &second, "gone": &second},
	})
	port0, port1 := packet.Flags(0).WithPort(0), packet.Flags(0).WithPort(1)
	want := map[int32]arrivalLink{2: {0, port0, &first}, 3: {7, port1, &second}, 4: {7, port1, &second}, 5: {0, port0, &first}, 6: {9, port0, &first}}
	if !maps.Equal(table.arrivals, want) {
		t.Errorf("got %v, want %v", table.arrivals, want)
	}
}
