package main

import (
	"encoding/hex"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/ring"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/host/route"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/header"
)

var sendBenchmarks = []benchmark{
	{"mlx5_tx", true, sendJob{payload: 18, perCall: 64, limit: 1}.againstC()},
	{"mlx5_tx_singly", false, sendJob{payload: 18, perCall: 1}.againstC()},
	{"mlx5_tx_1200", false, sendJob{payload: 1200, perCall: 64}.againstC()},
}

const (
	sendRingSize = 1024
	sendsPerLap  = 4 * sendRingSize
)

// A sendJob sends batches of 64 to one destination, in calls of perCall.
type sendJob struct {
	payload, perCall int
	limit            float64
}

func (j sendJob) againstC() func(*session) (result, error) {
	return pinned(func(s *session) (result, error) {
		ours := newTransmitter(j)
		defer ours.close()
		frame := make([]byte, frameRoom)
		ours.template.Write(frame, nil, sendring.OffloadPlain)
		peer, err := startC(s, "tx", nil, strconv.Itoa(sendRingSize), strconv.Itoa(frameStride), strconv.Itoa(j.payload), hex.EncodeToString(frame[:ours.template.Size()]))
		if err != nil {
			return result{}, err
		}
		defer peer.stop()
		r, err := raceC(s, ours, sendsPerLap, peer)
		r.Limit = j.limit
		return r, err
	})
}

// A transmitter is a tile's real sender on a real mlx5 send queue. Like the C
// peer it has one fixed route.
type transmitter struct {
	cardMemory
	job      sendJob
	sender   *send.Sender
	ring     *sendring.Ring
	spec     header.Spec
	template header.Template
	payloads [][]byte

	cqes      [][ring.CQESize]byte
	doorbell  *[8]byte
	completed uint32
	digest    uint64
}

func newTransmitter(j sendJob) *transmitter {
	t := &transmitter{job: j, sender: send.New(nil, nil)}
	t.spec = header.Spec{Src: netip.MustParseAddrPort("198.18.0.2:9000"), Dst: netip.MustParseAddrPort("198.18.0.1:9000")}
	t.template.Set(&t.spec)
	t.ring = &sendring.Ring{
		Base: mem.Addr(t.frames(sendRingSize).Bytes), Stride: uintptr(frameStride), Room: frameRoom,
		Frames: make([]sendring.Outgoing, sendRingSize), Offloads: sendring.OffloadTunnel,
	}
	cq, uar := ring.NewCQ(t.cardMemory.ring(sendRingSize, ring.CQESize), 0), t.pages(4096)
	ring.NewTX(ring.TXConfig{SQ: t.cardMemory.ring(sendRingSize, ring.BlockSize), CQ: cq, Number: 1, UAR: uar, LKey: 2, MultiPacketSize: 1024}, t.ring)
	t.cqes, t.doorbell = mem.Slice[[ring.CQESize]byte](cq.Entries, sendRingSize), mem.At[[8]byte](uar+0x800)
	t.sender.SetRing(0, t.ring, t)
	data := make([]byte, backend.BurstSize*j.payload)
	for i := range data {
		data[i] = byte(i / j.payload)
	}
	t.payloads = slices.Collect(slices.Chunk(data, j.payload))
	return t
}

// Lookup implements [send.Routes].
func (t *transmitter) Lookup(_, _ netip.AddrPort) (*header.Template, int) { return &t.template, 1472 }

// Router implements [send.Routes].
func (t *transmitter) Router() *route.Router { return nil }

// lap does as its namesake in c/tx.c. Each Flush reaps the batch before.
func (t *transmitter) lap() time.Duration {
	before, start := t.ring.Sent, time.Now()
	for range sendsPerLap / backend.BurstSize {
		for i := 0; i < backend.BurstSize; i += t.job.perCall {
			_ = t.sender.Send(t.spec.Src, t.spec.Dst, t.payloads[i:i+t.job.perCall]) // a failure shows in the digest
		}
		t.sender.Flush()
		e := &t.cqes[t.completed%sendRingSize]
		e[60], e[61], e[63] = t.doorbell[1], t.doorbell[2], byte(t.completed/sendRingSize&1)
		t.completed++
	}
	t.sender.Flush()
	took := time.Since(start)
	t.digest += t.ring.Sent - before
	for i := uint32(0); i < sendRingSize; i += 61 {
		for _, b := range mem.Slice[byte](t.ring.Addr(i), t.template.Size()+t.job.payload) {
			t.digest += uint64(b)
		}
	}
	return took
}

func (t *transmitter) takeDigest() (d uint64) {
	d, t.digest = t.digest, 0
	return d
}
