package output

import (
	"bytes"
	"flag"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/capture"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
)

// TestMain seeds the property tests; -rapid.seed chooses another seed.
func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // rapid has registered it
	m.Run()
}

// headerSize is the size of a recording that has no packet.
const headerSize = 60

func prepare(t *testing.T, text string, env Env) Output {
	t.Helper()
	if env.Log == nil {
		env.Log = zap.NewNop()
	}
	out, err := testutil.Must(Parse(text)).Prepare(t.Context(), env)
	testutil.Check(t, err)
	t.Cleanup(func() { out.Close() })
	return out
}

func open(t *testing.T, text string, env Env) Output {
	t.Helper()
	out := prepare(t, text, env)
	out.Commit()
	return out
}

// finish closes an output, and holds it to the law of counts.
func finish(t *testing.T, out Output, given int) Stats {
	t.Helper()
	if err := out.Close(); err != nil {
		t.Fatal(err)
	}
	s := out.Stats()
	total := s.Sent
	for _, n := range s.Drops {
		total += n
	}
	for _, n := range s.Skipped {
		total += n
	}
	if total != uint64(given) || s.Queued != 0 {
		t.Fatalf("given %d packets, the output counts %+v", given, s)
	}
	return s
}

var arrival = time.Unix(1700000000, 123456789)

// deliver passes frames through a software NIC to a handler, a nanosecond apart.
func deliver(t *testing.T, h tile.Handler, frames ...[]byte) {
	t.Helper()
	card := softnic.New(softnic.Config{MTU: 65535 + 40})
	defer card.Close()
	simulated := engine.Config{Promiscuous: true, InOrder: true, RingSize: 128, SendRingSize: 64, KeepLimit: 1}
	simulated.Interface = seam.Plug(&simulated, card)
	e := testutil.Must(engine.Open(simulated))
	defer e.Close()
	if err := e.Start(); err != nil {
		t.Fatal(err)
	}
	var handled sync.WaitGroup
	handled.Add(len(frames))
	counting := func(b *tile.Batch) {
		h(b)
		handled.Add(-len(b.Packets()))
	}
	for _, rule := range []string{"udp:*", "gre", "erspan"} {
		testutil.Must(e.AddFlow(engine.FlowConfig{Name: rule, Rule: testutil.Must(flow.Parse(rule)), NewHandler: func(int) tile.Handler { return counting }}))
	}
	for i, frame := range frames {
		fate := softnic.Full
		for ; fate == softnic.Full; runtime.Gosched() {
			fate = card.Offer(frame, arrival.Add(time.Duration(i)))
		}
		if fate != softnic.Queued {
			t.Fatalf("frame %d: %v", i, fate)
		}
	}
	handled.Wait() // closing the engine allocates, which must not count against a handler
}

func give(t *testing.T, out Output, frames ...[]byte) {
	t.Helper()
	deliver(t, out.NewHandler("feed", 0), frames...)
}

// numbered returns payloads of these sizes, which differ where they can.
func payloadsOfSizes(sizes ...int) (payloads [][]byte) {
	for i, size := range sizes {
		payloads = append(payloads, bytes.Repeat([]byte{byte(i), byte(i >> 8), 0xa5}, size/3+1)[:size])
	}
	return payloads
}

func framesOf(base testframe.Spec, payloads [][]byte) (frames [][]byte) {
	for _, base.Payload = range payloads {
		frames = append(frames, base.Build())
	}
	return frames
}

// notUDPFrame is a tunnel's frame that carries something of the local
// experimental EtherType.
func notUDPFrame() []byte {
	frame := testframe.Spec{Tunnel: testframe.GRE}.Build()
	frame[36], frame[37] = 0x88, 0xb5
	return frame
}

func readFrames(t *testing.T, file []byte) (frames [][]byte, times []time.Time) {
	t.Helper()
	r := testutil.Must(capture.NewReader(bytes.NewReader(file)))
	for {
		frame, at, err := r.Next()
		if err == io.EOF {
			return frames, times
		} else if err != nil {
			t.Fatalf("after %d frames: %v", len(frames), err)
		}
		frames, times = append(frames, bytes.Clone(frame)), append(times, at)
	}
}

func readFiles(t *testing.T, paths ...string) (frames [][]byte) {
	t.Helper()
	for _, path := range paths {
		more, _ := readFrames(t, testutil.Must(os.ReadFile(path)))
		frames = append(frames, more...)
	}
	return frames
}

func listen(t *testing.T, address string) *net.UDPConn {
	conn := testutil.Must(net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(address))))
	t.Cleanup(func() { conn.Close() })
	return conn
}

// expect reads payloads in order, and returns the last one's source.
func expect(t *testing.T, conn *net.UDPConn, payloads ...[]byte) (from netip.AddrPort) {
	t.Helper()
	b := make([]byte, 1<<16)
	_ = conn.SetReadDeadline(time.Now().Add(30 * time.Second))
	for i, want := range payloads {
		n, src, err := conn.ReadFromUDPAddrPort(b)
		if from = src; err != nil || !bytes.Equal(b[:n], want) {
			t.Fatalf("datagram %d: got %d bytes (%.6x), %v; want %d (%.6x)", i, n, b[:n], err, len(want), want)
		}
	}
	return from
}
