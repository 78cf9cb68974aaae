package main

import (
	"encoding/hex"
	"strconv"
	"time"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/datapath/loop"
	"github.com/millrace-io/millrace/internal/datapath/send"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/header"
	"github.com/millrace-io/millrace/tile"
)

var sendBenchmarks = []benchmark{
	{"tx_mixed_dpdk", true, sendJob{limit: 0.9}.againstDPDK()},
	{"tx_singly_dpdk", true, sendJob{limit: 1, payload: 18, singly: true}.againstDPDK()},
	{"echo_dpdk", true, echoAgainstDPDK(receiveJob{limit: 0.8, payload: 18})},
	{"echo_1200_dpdk", true, echoAgainstDPDK(receiveJob{limit: 0.8, payload: 1200, cold: true})},
	{"mlx5_tx", true, sendJob{limit: 1}.againstC()},
	{"mlx5_tx_18", false, sendJob{payload: 18}.againstC()},
	{"mlx5_tx_singly", false, sendJob{payload: 18, singly: true}.againstC()},
	{"mlx5_tx_1200", false, sendJob{payload: 1200}.againstC()},
}

const sendsPerLap = 4 * sendRingSize

// A sendJob sends batches of 64 to one destination. Its zero fields mean payloads of
// mixed sizes, and a call of Send for each batch. A peer always gets whole batches.
type sendJob struct {
	payload int
	singly  bool // a call of SendTo for each payload
	limit   float64
}

// payloads returns those of a lap, as its namesake in c/sent.h does.
func (j sendJob) payloads() (payloads [][]byte) {
	room := max(j.payload, largestPayload)
	data := make([]byte, backend.BurstSize*room)
	for i := range data {
		data[i] = byte(i % 251)
	}
	random := uint32(1)
	for i := range sendsPerLap {
		random = random*1664525 + 1013904223
		size := j.payload
		if size == 0 {
			size = smallestPayload + int(random>>16)%(largestPayload-smallestPayload+1)
		}
		payloads = append(payloads, data[i%backend.BurstSize*room:][:size])
	}
	return payloads
}

// A senderStarter starts one variant of a peer.
type senderStarter func(s *session, args ...string) (*cPeer, error)

func (j sendJob) againstC() func(*session) (result, error) {
	return j.againstFastest(func(s *session, args ...string) (*cPeer, error) { return startC(s, "tx", nil, args...) })
}

func (j sendJob) againstDPDK() func(*session) (result, error) {
	variant := func(copier string) senderStarter {
		return func(s *session, args ...string) (*cPeer, error) {
			return startDPDK(s, "dpdk_tx", []string{"-DCOPY=" + copier}, args...)
		}
	}
	return j.againstFastest(variant("rte_memcpy"), variant("memcpy"))
}

func (j sendJob) againstFastest(variants ...senderStarter) func(*session) (result, error) {
	return pinned(func(s *session) (r result, err error) {
		way, err := s.newRouted()
		if err != nil {
			return r, err
		}
		defer way.close()
		ours := newTransmitter(j, way)
		var template header.Template
		template.Set(&way.spec)
		headers := make([]byte, template.Size())
		template.Write(headers, nil, sendring.OffloadPlain)
		var peers []*cPeer
		for _, start := range variants {
			p, err := start(s, strconv.Itoa(sendRingSize), strconv.Itoa(frameStride), strconv.Itoa(j.payload), hex.EncodeToString(headers))
			if err != nil {
				return r, err
			}
			defer p.stop()
			peers = append(peers, p)
		}
		r, err = raceC(s, ours, sendsPerLap, peers...)
		r.Limit = j.limit
		return r, err
	})
}

// A transmitter is a handler that sends through the public calls, a tile's real
// sender and route cache, and a real mlx5 send queue.
type transmitter struct {
	*routed
	job         sendJob
	tile        *loop.Tile
	sinks       []*loop.Sink
	sender      *send.Sender
	card        *sendCard
	destination *tile.Destination
	payloads    [][]byte

	took   time.Duration
	digest uint64
}

func newTransmitter(j sendJob, way *routed) *transmitter {
	t := &transmitter{routed: way, job: j, sender: newSender(), payloads: j.payloads()}
	t.card = t.newSendCard(mem.Addr(t.frames(sendRingSize).Bytes))
	t.sender.SetRing(0, t.card.ring, t.router.NewCache())
	t.destination = must(tile.NewDestination(tile.DestinationConfig{Addr: t.dst}))
	t.tile = must(loop.New(loop.Config{Sender: t.sender}))
	t.mapped.Push(t.tile.Close)
	t.sinks = []*loop.Sink{{Handler: loop.HandlerOf(t.handle), Source: t.src, FlushInterval: time.Hour}}
	t.tile.SetSink(0, t.sinks[0])
	return t
}

// handle does as lap in c/tx.c. Each Flush reaps the batch before. A failure to
// send shows in the digest.
func (t *transmitter) handle(b *tile.Batch) {
	start := time.Now()
	for rest := t.payloads; len(rest) > 0; rest = rest[backend.BurstSize:] {
		if batch := rest[:backend.BurstSize]; t.job.singly {
			sendSingly(b, t.destination, batch)
		} else {
			_ = b.Send(t.dst, batch...)
		}
		t.sender.Flush()
		t.card.complete()
	}
	t.sender.Flush()
	t.took = time.Since(start)
}

func sendSingly(b *tile.Batch, to *tile.Destination, payloads [][]byte) {
	for _, payload := range payloads {
		_ = b.SendTo(to, payload)
	}
}

// lap calls the handler once, with the empty batch that a closing flow gets.
func (t *transmitter) lap() time.Duration {
	before := t.card.ring.Sent
	t.tile.Attach(0, t.sinks[0])
	t.tile.Detach(t.sinks)
	t.digest += t.card.ring.Sent - before + t.card.digest(backend.BurstSize)
	return t.took
}

func (t *transmitter) takeDigest() (d uint64) {
	d, t.digest = t.digest, 0
	return d
}
