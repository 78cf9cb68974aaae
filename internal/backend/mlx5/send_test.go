package mlx5_test

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// An outgoing frame is posted in one form, and must leave in another.
type outgoing struct {
	posted, want []byte
	offload      sendring.Offload
}

// unfinished leaves the checksums of an IPv4 datagram to the card.
func unfinished(s spec, offload sendring.Offload) outgoing {
	want := s.Build()
	frame, ip := slices.Clone(want), packet.EthernetSize
	if clear(frame[ip+10:][:2]); s.Tunnel == gre {
		ip += packet.IPv4Size + packet.GRESize
		clear(frame[ip+10:][:2])
	}
	udp := frame[ip+packet.IPv4Size:]
	binary.BigEndian.PutUint16(udp[6:], packet.Fold(packet.Sum(frame[ip+12:][:8], packet.Sum(udp[4:6], packet.SumOf(packet.ProtoUDP)))))
	return outgoing{frame, want, offload}
}

func sendable(most sendring.Offload) (frames []outgoing) {
	plain := func(frame []byte) {
		frames = append(frames, outgoing{posted: frame, want: append(slices.Clone(frame), make([]byte, max(0, 60-len(frame)))...)})
	}
	for _, size := range []int{14, 17, 18, 19, 42, 60} { // around the inline header
		plain(datagram("x")[:size])
	}
	plain(spec{VLANs: []uint16{1}}.Build())
	plain(spec{VLANs: []uint16{1, 2}}.Build()[:22])
	plain(spec{VLANs: []uint16{1, 2}, Payload: bytes.Repeat([]byte("full"), 1472/4)}.Build())
	if most >= sendring.OffloadPlain {
		frames = append(frames, unfinished(spec{Payload: []byte("an odd number of bytes.")}, sendring.OffloadPlain))
	}
	if most >= sendring.OffloadTunnel {
		frames = append(frames, unfinished(spec{Payload: []byte("inner"), Tunnel: gre}, sendring.OffloadTunnel))
	}
	return frames
}

func post(ring *sendring.Ring, o outgoing) { ring.Post(copy(ring.Next(), o.posted), o.offload) }

func reapAll(t *testing.T, ring *sendring.Ring) {
	for deadline := time.Now().Add(time.Minute); ring.Done != ring.Posted; time.Sleep(10 * time.Microsecond) {
		if ring.Reap(); time.Now().After(deadline) {
			t.Fatalf("frames %d to %d never completed", ring.Done, ring.Posted)
		}
	}
}

func TestSendsInEveryMode(t *testing.T) {
	for name, c := range map[string]struct {
		cfg      softnic.Config
		offloads sendring.Offload
		frames   uint64 // enough to wrap the 16-bit count of blocks
	}{
		"multi-packet": {softnic.Config{}, sendring.OffloadTunnel, 270_000},
		"plain":        {softnic.Config{NoMultiPacket: true, NoGRE: true}, sendring.OffloadPlain, 70_000},
		"inline":       {softnic.Config{InlineL2: true}, sendring.OffloadTunnel, 70_000},
		"late":         {softnic.Config{NoChecksums: true, SendDelay: 2 * time.Millisecond}, sendring.NoOffload, 3000},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var mu sync.Mutex
			var expected [][]byte
			c.cfg.Transmit = func(frame []byte) {
				mu.Lock()
				defer mu.Unlock()
				if !bytes.Equal(frame, expected[0]) && !t.Failed() {
					t.Errorf("sent %x, want %x", frame, expected[0])
				}
				expected = expected[1:]
			}
			r := start(t, c.cfg, 2)
			ring, random := r.SendRing(1), rand.New(rand.NewPCG(3, 4))
			if ring.Offloads != c.offloads {
				t.Fatalf("offloads %d, want %d", ring.Offloads, c.offloads)
			}
			ring.Posted, ring.Flushed, ring.Done = 1<<32-100, 1<<32-100, 1<<32-100
			frames := sendable(ring.Offloads)
			var posted, batches uint64
			for ; posted < c.frames && !t.Failed(); batches++ {
				if ring.Full() {
					reapAll(t, ring)
				}
				alike, next := random.IntN(2) == 0, frames[0]
				for n := 1 + random.IntN(sendSize); n > 0 && !ring.Full(); n-- {
					if !alike {
						next = frames[random.IntN(len(frames))]
					}
					mu.Lock()
					expected = append(expected, next.want)
					mu.Unlock()
					post(ring, next)
					posted++
				}
				ring.Flush()
				ring.Reap()
			}
			reapAll(t, ring)
			stats := r.card.Stats()
			if ring.Sent != posted || ring.Failed != 0 || stats.SentFrames != posted || stats.SendCompletions != batches || stats.Doorbells > batches {
				t.Errorf("%d frames in %d batches: sent %d, failed %d; the card saw %+v", posted, batches, ring.Sent, ring.Failed, stats)
			}
			if packed := stats.SendEntries < posted; packed != (r.Info().Features["multi_packet_send"] == "true") {
				t.Errorf("%d frames took %d entries", posted, stats.SendEntries)
			}
		})
	}
}

func TestAnErrorCompletionCountsEveryFrame(t *testing.T) {
	r := open(t, newCard(t, softnic.Config{}), 1, mlx5.Options{NoMultiPacket: true})
	ring, good := r.SendRing(0), outgoing{posted: datagram("x")}
	r.card.HoldSends(true)
	for _, o := range []outgoing{good, good, {posted: make([]byte, 13)}, good, good} {
		post(ring, o)
	}
	ring.Flush()
	post(ring, good) // never flushed
	r.card.HoldSends(false)
	reapAll(t, ring)
	r.expectEvent(backend.QueueFailed, 0, "syndrome 0x1")
	post(ring, good)
	ring.Flush()
	if faults := r.card.TakeFaults(); ring.Sent != 2 || ring.Failed != 5 || ring.Done != ring.Posted || len(faults) != 1 {
		t.Errorf("sent %d and failed %d; faults %q", ring.Sent, ring.Failed, faults)
	}
}

func TestSendingAllocatesNothing(t *testing.T) {
	for _, inline := range []bool{false, true} {
		r := start(t, softnic.Config{InlineL2: inline}, 1)
		ring, frame := r.SendRing(0), outgoing{posted: datagram("x")}
		allocs := testing.AllocsPerRun(50, func() {
			for range 10 {
				post(ring, frame)
			}
			ring.Flush()
			reapAll(t, ring)
		})
		if allocs != 0 || ring.Sent != 510 {
			t.Errorf("%v allocations a batch; %d sent", allocs, ring.Sent)
		}
	}
}
