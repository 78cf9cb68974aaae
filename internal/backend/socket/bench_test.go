package socket

import (
	"errors"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/testutil"
)

// BenchmarkDrain fills a queue's socket and an ordinary one in turn, and times
// the emptying of each. Taking turns and medians keeps noise out of the ratio.
func BenchmarkDrain(b *testing.B) {
	b.Run("address", func(b *testing.B) { benchmarkDrain(b, loopback4, loopback4) })
	b.Run("port", func(b *testing.B) { benchmarkDrain(b, netip.Addr{}, loopback4) })
	b.Run("pktinfo", func(b *testing.B) { benchmarkDrain(b, netip.Addr{}, addr("127.0.0.2")) })
}

func benchmarkDrain(b *testing.B, on, dst netip.Addr) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	r, from := newRig(b, backend.Config{}, Options{ReceiveBuffer: 4 << 20}), bound(b, loopback4)
	ours, payload := netip.AddrPortFrom(dst, r.listen(on).Port()), pattern(64, 0)
	plain := testutil.Must(net.ListenUDP("udp4", &net.UDPAddr{IP: on.AsSlice()}))
	defer plain.Close()
	_, granted := r.Buffer()
	testutil.Check(b, plain.SetReadBuffer(granted))
	theirs := netip.AddrPortFrom(dst, nameOf(plain).Port())
	var fd int
	testutil.Check(b, testutil.Must(plain.SyscallConn()).Control(func(s uintptr) { fd = int(s) }))
	n, room := granted/1024, make([]byte, 2048)
	timed := func(to netip.AddrPort, take func() int) float64 {
		send(from, to, n, payload)
		start := threadTime()
		for got := 0; got < n; {
			got += take()
		}
		return float64(threadTime()-start) / float64(n)
	}
	var queue, loop, ratio, bareRatio []float64
	for b.Loop() {
		q := timed(ours, func() int { return r.poll(r.queues[0]) })
		bare := timed(theirs, func() int { return r.leftovers.inbox.Receive(fd) })
		l := timed(theirs, func() int {
			if _, _, err := plain.ReadFromUDPAddrPort(room); err != nil {
				b.Fatal(err)
			}
			return 1
		})
		queue, loop, ratio = append(queue, q), append(loop, l), append(ratio, q/l)
		bareRatio = append(bareRatio, bare/l)
	}
	reportMedians(b, map[string][]float64{"queue-ns/packet": queue, "loop-ns/packet": loop, "ratio": ratio, "bare-ratio": bareRatio})
}

func reportMedians(b *testing.B, byUnit map[string][]float64) {
	b.ReportMetric(0, "ns/op")
	for unit, samples := range byUnit {
		slices.Sort(samples)
		b.ReportMetric(samples[len(samples)/2], unit)
	}
}

// threadTime leaves out the time for which other programs had the processor.
func threadTime() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now)
	return now.Nano()
}

// BenchmarkChange compares, in turns, opening and closing one flow alone and
// beside 2,000 others, and then adding and removing 5,000 flows beside 5,000.
func BenchmarkChange(b *testing.B) {
	for name, rule := range map[string]func(i int) flow.Rule{
		"ports":     func(i int) flow.Rule { return flow.Rule{Addr: loopback4, Port: uint16(12000 + i)} },
		"addresses": func(i int) flow.Rule { return flow.Rule{Addr: nthLoopback(i), Port: 11999} },
		"sources": func(i int) flow.Rule {
			return flow.Rule{Addr: loopback4, Port: 11998, Src: netip.PrefixFrom(nthLoopback(i), 32)}
		},
	} {
		rules := make([]flow.Rule, 10001)
		for i := range rules {
			rules[i] = rule(i)
		}
		b.Run(name, func(b *testing.B) { benchmarkChange(b, rules) })
	}
}

func nthLoopback(i int) netip.Addr { return netip.AddrFrom4([4]byte{127, 1, byte(i >> 8), byte(i)}) }

func benchmarkChange(b *testing.B, rules []flow.Rule) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	r := newRig(b, backend.Config{}, Options{})
	add := func(rules []flow.Rule) float64 {
		start := threadTime()
		testutil.Check(b, errors.Join(r.Bind(rules), r.Add(rules)))
		return float64(threadTime() - start)
	}
	remove := func(rules []flow.Rule) float64 {
		start := threadTime()
		testutil.Check(b, r.Remove(rules))
		r.Release(rules)
		return float64(threadTime() - start)
	}
	samples := map[string][]float64{}
	one := func(label string) {
		for range 100 {
			samples["open-"+label] = append(samples["open-"+label], add(rules[10000:10001]))
			samples["close-"+label] = append(samples["close-"+label], remove(rules[10000:10001]))
		}
	}
	for b.Loop() {
		one("alone-ns")
		add(rules[:2000])
		one("beside-ns")
		add(rules[2000:5000])
		samples["add-half-ns/rule"] = append(samples["add-half-ns/rule"], add(rules[5000:10000])/5000)
		samples["remove-half-ns/rule"] = append(samples["remove-half-ns/rule"], remove(rules[5000:10000])/5000)
		remove(rules[:5000])
	}
	reportMedians(b, samples)
}
