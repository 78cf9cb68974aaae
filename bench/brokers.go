package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/app/output"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/seam"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/tile"
)

// These rows take this process's CPU time, from a batch in hand to the last
// acknowledgement. Brokers run in other processes, and are not counted.
var brokerBenchmarks = []benchmark{{"json", false, jsonRow}, {"kafka", false, kafkaRow}, {"nats", false, natsRow}}

const (
	messageSize     = 200
	batchesPerRound = 1000
	messagesInRound = batchesPerRound * backend.BurstSize
)

// A message is what a peer is given: the same packet as the output, already parsed.
type message struct {
	at       time.Time
	src, dst netip.AddrPort
	payload  []byte
}

// A bareLoop sends messagesInRound messages, cycling over those given.
type bareLoop func([]message) error

func jsonRow(s *session) (result, error) {
	return compareOutput(s, "json:"+os.DevNull, bareJSON, "encoding/json through a buffer; both to /dev/null")
}

func kafkaRow(s *session) (result, error) {
	address, err := freeTCPAddress()
	if err != nil {
		return result{}, err
	}
	broker, err := s.start(kfakeReady, "env", kfakeVariable+"="+address, os.Args[0])
	if err != nil {
		return result{}, err
	}
	defer broker.kill()
	return compareOutput(s, "kafka:"+address+"/"+topic, bareKafka(address), "franz-go's defaults, the same key and headers; kfake on loopback")
}

func natsRow(s *session) (result, error) {
	if err := needTools("nats-server"); err != nil {
		return result{}, err
	}
	address, err := freeTCPAddress()
	if err != nil {
		return result{}, err
	}
	at := netip.MustParseAddrPort(address)
	broker, err := s.start("Server is ready", "nats-server", "-a", at.Addr().String(), "-p", fmt.Sprint(at.Port()))
	if err != nil {
		return result{}, err
	}
	defer broker.kill()
	return compareOutput(s, "nats:"+address+"/"+topic, bareNATS(address), "nats.go, the same headers, one flush at the end; nats-server on loopback")
}

func compareOutput(s *session, text string, peer bareLoop, note string) (r result, err error) {
	spec, err := output.Parse(text)
	if err != nil {
		return r, err
	}
	batchErr := withFullBatch(func(b *tile.Batch) {
		var messages []message
		for i := range b.Packets() {
			p := &b.Packets()[i]
			messages = append(messages, message{b.Time(p), p.Src(), p.Dst(), p.Payload()})
		}
		ours := func() (float64, error) { return costPerMessage(func() error { return feedOutput(spec, b) }) }
		theirs := func() (float64, error) {
			return costPerMessage(func() error {
				done := make(chan error)
				go func() { done <- peer(messages) }() // off the tile's locked thread, where waiting costs more
				return <-done
			})
		}
		r, err = alternate(s.turns(7), ours, theirs)
	})
	r.Note = note
	return r, errors.Join(err, batchErr)
}

func costPerMessage(round func() error) (float64, error) {
	runtime.GC()
	start := readClock(unix.CLOCK_PROCESS_CPUTIME_ID)
	err := round()
	return float64(readClock(unix.CLOCK_PROCESS_CPUTIME_ID)-start) / messagesInRound, err
}

func feedOutput(spec output.Spec, b *tile.Batch) error {
	out, err := spec.Prepare(context.Background(), output.Env{Log: zap.NewNop(), Lossless: true})
	if err != nil {
		return err
	}
	out.Commit()
	handler := out.NewHandler("feed", 0)
	for range batchesPerRound {
		handler(b)
	}
	if err := out.Close(); err != nil {
		return err
	}
	if stats := out.Stats(); stats.Sent != messagesInRound {
		return fmt.Errorf("of %d messages, %v counts %+v", messagesInRound, spec, stats)
	}
	return nil
}

// withFullBatch calls use from a handler, once, with packets from as many sources.
func withFullBatch(use func(*tile.Batch)) error {
	card := softnic.New(softnic.Config{})
	defer card.Close()
	config := engine.Config{Promiscuous: true}
	config.Interface = seam.Plug(&config, card)
	e, err := engine.Open(config)
	if err != nil {
		return err
	}
	defer e.Close()
	offered, done := make(chan struct{}), make(chan struct{})
	used := false
	handler := func(b *tile.Batch) {
		<-offered // so the first batch or the second is full
		if !used && len(b.Packets()) == backend.BurstSize {
			used = true
			use(b)
			close(done)
		}
	}
	rule, err := flow.Parse("udp:*")
	if err != nil {
		return err
	}
	if _, err := e.AddFlow(engine.FlowConfig{Name: "feed", Rule: rule, NewHandler: func(int) tile.Handler { return handler }}); err != nil {
		return err
	}
	if err := e.Start(); err != nil {
		return err
	}
	err = offerMessages(card, 2*backend.BurstSize)
	close(offered)
	if err == nil {
		<-done
	}
	return err
}

func offerMessages(card *softnic.Card, count int) error {
	for i := range count {
		spec := testframe.Spec{Payload: fmt.Appendf(nil, "%0*d", messageSize, i)}
		spec.Src = netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 18, 1, byte(i + 1)}), 5000)
		if fate := card.Offer(spec.Build(), time.Now()); fate != softnic.Queued {
			return fmt.Errorf("the software NIC refused a frame: %v", fate)
		}
	}
	return nil
}
