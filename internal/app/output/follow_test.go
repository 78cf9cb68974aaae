package output

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/output/resolve/dnstest"
	"github.com/millrace-io/millrace/internal/testutil"
)

// A watched Env counts its events.
type watched struct {
	Env
	t      *testing.T
	mu     sync.Mutex
	events map[string]int
}

// watch returns nil in the process that only starts the isolated one.
func watch(t *testing.T) *watched {
	t.Parallel()
	if !testutil.Isolate(t) {
		return nil
	}
	w := &watched{t: t, events: map[string]int{}}
	w.Env = Env{Host: testutil.Monitor(t), Group: new(Group), Event: func(kind string) {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.events[kind]++
	}}
	return w
}

func (w *watched) await(kind string, count int) {
	w.t.Helper()
	if !slices.Contains(EventKinds(), kind) {
		w.t.Fatalf("EventKinds lacks %s", kind)
	}
	testutil.Eventually(w.t, kind, func() bool {
		w.mu.Lock()
		defer w.mu.Unlock()
		return w.events[kind] == count
	})
}

// start opens the one output of each flow, which is given as a rule and then the output.
func (w *watched) start(texts ...string) (outs []Output) {
	flows := flowsOf(texts...)
	testutil.Check(w.t, Check(flows))
	for _, f := range flows {
		outs = append(outs, prepare(w.t, f.Outputs[0].String(), w.Env))
	}
	w.Group.SetFlows(flows)
	for _, out := range outs {
		out.Commit()
	}
	return outs
}

func flowsOf(texts ...string) (flows []FlowOutputs) {
	for _, text := range texts {
		words := strings.Fields(text)
		f := FlowOutputs{Name: words[0], Rule: testutil.Must(flow.Parse(words[0]))}
		for _, word := range words[1:] {
			f.Outputs = append(f.Outputs, testutil.Must(Parse(word)))
		}
		flows = append(flows, f)
	}
	return flows
}

func relay(t *testing.T, out Output, to *net.UDPConn) {
	t.Helper()
	payloads := payloadsOfSizes(5, 6, 7)
	give(t, out, framesOf(from4, payloads)...)
	expect(t, to, payloads...)
}

func drops(t *testing.T, out Output, reason string) {
	t.Helper()
	before := settled(t, out).Drops[reason]
	give(t, out, bulk(10, 10)...)
	if s := settled(t, out); s.Drops[reason] != before+10 {
		t.Fatalf("%+v; want 10 more as %s", s, reason)
	}
}

func TestSendingResumesOnARecreatedInterface(t *testing.T) {
	w := watch(t)
	if w == nil {
		return
	}
	peer := newPeer(t)
	conn := listenIn(t, peer, "0.0.0.0:1")
	for _, option := range []string{"", ",keep-source"} {
		out := open(t, "udp:198.18.0.1:1,interface=eth0"+option, w.Env)
		relay(t, out, conn)
		testutil.Sh(t, "ip link delete eth0")
		drops(t, out, "unreachable")
		peer.Connect(1)
		peer.Sh("ip route add 198.19.0.0/16 via " + testutil.HostIP4)
		testutil.Must(w.Host.Refresh())
		relay(t, out, conn)
		finish(t, out, 16)
	}
}

func TestANameIsFollowed(t *testing.T) {
	w := watch(t)
	if w == nil {
		return
	}
	dns := dnstest.Start(t)
	out := open(t, "udp:collector.test:1", w.Env)
	w.await("name_unresolved", 1)
	drops(t, out, "unresolved")
	dns.Set("collector.test", "127.0.0.2")
	w.await("name_resolved", 1)
	relay(t, out, listen(t, "127.0.0.2:1"))
	dns.Set("collector.test", "::1")
	w.await("name_moved", 1)
	relay(t, out, listen(t, "[::1]:1"))
	finish(t, out, 16)
}

// The server's silence outlasts a lookup, whose failure would be an event.
func TestNothingWaitsForSilentDNS(t *testing.T) {
	w := watch(t)
	if w == nil {
		return
	}
	dns := dnstest.Start(t)
	dns.Set("known.test", "127.0.0.2")
	first := w.start("udp:9 udp:known.test:1")[0]
	relay(t, first, listen(t, "127.0.0.2:1")) // the first packets wait for the answer

	dns.Silent.Store(true)
	outs := w.start("udp:9 udp:known.test:2", "udp:10 udp:a.test:1+b.test:1+c.test:1")
	finish(t, first, 3)
	relay(t, outs[0], listen(t, "127.0.0.2:2"))
	give(t, outs[1], bulk(10, 10)...)
	if s := finish(t, outs[1], 10); s.Drops["unresolved"] != 10 {
		t.Errorf("%+v", s)
	}
	w.await("name_unresolved", 0)
}

func TestWarningsNameWhatCheckDoesNotLookUp(t *testing.T) {
	if watch(t) == nil {
		return
	}
	dnstest.Start(t).Set("here.test", "127.0.0.2")
	flows := flowsOf("udp:1 udp:here.test:1 udp:missing.test:1")
	testutil.Check(t, Check(flows))
	if got := fmt.Sprint(Warnings(t.Context(), flows)); !strings.Contains(got, "missing.test") || !strings.Contains(got, "back into itself") {
		t.Error(got)
	}
}

func TestALoopIsStoppedWhileTheAddressIsHere(t *testing.T) {
	w := watch(t)
	if w == nil {
		return
	}
	peer := newPeer(t)
	collector := listenIn(t, peer, "198.18.0.1:1")
	outs := w.start("udp:1 udp:127.0.0.1:2", "udp:2 udp:198.18.0.1:1")
	relay(t, outs[1], collector)
	testutil.Sh(t, "ip address add 198.18.0.1/32 dev lo")
	w.await("loop_stopped", 1)
	drops(t, outs[1], "loop")
	relay(t, outs[0], listen(t, "127.0.0.1:2")) // only the newcomer is stopped
	testutil.Sh(t, "ip address delete 198.18.0.1/32 dev lo")
	w.await("loop_ended", 1)
	relay(t, outs[1], collector)
	finish(t, outs[1], 16)
}

func TestALoopIsStoppedWhileTheNameIsHere(t *testing.T) {
	w := watch(t)
	if w == nil {
		return
	}
	peer, dns := newPeer(t), dnstest.Start(t)
	dns.Set("collector.test", testutil.HostIP4)
	out := w.start("udp:1 udp:collector.test:1")[0]
	drops(t, out, "loop")
	w.await("loop_stopped", 1)
	dns.Set("collector.test", testutil.PeerIP4)
	w.await("name_moved", 1)
	w.await("loop_ended", 1)
	relay(t, out, listenIn(t, peer, "198.18.0.1:1"))
}

func BenchmarkCheck(b *testing.B) {
	for _, count := range []int{1 << 10, 1 << 14} {
		var texts []string
		for i := range count {
			texts = append(texts, fmt.Sprintf("udp:%d udp:127.0.0.1:%d json:%d", 1+i, 20000+i, i))
		}
		flows := flowsOf(texts...)
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			for b.Loop() {
				testutil.Check(b, Check(flows))
			}
		})
	}
}
