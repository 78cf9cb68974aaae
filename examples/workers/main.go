// Workers hands packets to a pool of goroutines without copying them. Each worker
// answers a datagram with its SHA-256 hash, which stands for any slow work.
//
//	go run ./examples/workers
//	echo hello | socat - udp:127.0.0.1:9000 | od -An -tx1
package main

import (
	"context"
	"crypto/sha256"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"sync"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/tile"
)

const (
	workers   = 4
	batchSize = 64 // the most that a handler gets
	batches   = 64 // with the workers, or waiting for them
	keepLimit = batches * batchSize
	// maxWait bounds the time for which stuck workers hold up the tile, for each batch.
	maxWait = 100 * time.Millisecond
)

// A pool's slices go round, from free to full and back, so nothing is allocated.
type pool struct{ free, full chan []tile.Kept }

func newPool() *pool {
	p := &pool{free: make(chan []tile.Kept, batches), full: make(chan []tile.Kept, batches)}
	for range batches {
		p.free <- make([]tile.Kept, 0, batchSize)
	}
	return p
}

// newHandler pushes back. While it waits for the workers, a burst stays in the ring or
// the socket's buffer, which holds far more than the pool. What it gives up on is shed,
// so the engine's statistics show every loss.
func (p *pool) newHandler(int) tile.Handler {
	timeout := time.NewTimer(maxWait)
	return func(b *tile.Batch) {
		timeout.Reset(maxWait)
		select {
		case kept := <-p.free:
			p.full <- keepAll(b, kept) // it has room for every slice
		case <-timeout.C:
			b.Shed(tile.All)
		}
	}
}

func keepAll(b *tile.Batch, kept []tile.Kept) []tile.Kept {
	packets := b.Packets()
	for i := range packets {
		if k, ok := b.Keep(&packets[i]); ok {
			kept = append(kept, k)
		} else {
			b.Shed(1 << i)
		}
	}
	return kept
}

func (p *pool) work(send func(...engine.Message) (int, error)) {
	var hashes [batchSize][sha256.Size]byte
	var answers [batchSize]engine.Message
	for kept := range p.full {
		for i := range kept {
			hashes[i] = sha256.Sum256(kept[i].Payload())
			answers[i] = engine.Message{Addr: kept[i].Src(), Payload: hashes[i][:]}
		}
		tile.Release(kept...)
		_, _ = send(answers[:len(kept)]...) // the engine counts what it refuses
		p.free <- kept[:0]
	}
}

func main() {
	cfg := engine.Config{KeepLimit: keepLimit}
	var rule flow.Rule
	flag.StringVar(&cfg.Interface, "interface", "", "interface to take the traffic from; without one, sockets are used")
	flag.TextVar(&rule, "flow", flow.MustParse("udp:127.0.0.1:9000"), "traffic to take")
	flag.Parse()
	if err := run(cfg, rule); err != nil {
		log.Fatal(err)
	}
}

func run(cfg engine.Config, rule flow.Rule) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	e, err := engine.Open(cfg)
	if err != nil {
		return err
	}
	defer e.Close()
	p := newPool()
	f, err := e.AddFlow(engine.FlowConfig{Rule: rule, NewHandler: p.newHandler})
	if err != nil {
		return err
	}
	var working sync.WaitGroup
	for range workers {
		working.Go(func() { p.work(f.Send) })
	}

	log.Printf("taking %v by the %s back end", rule, e.Info().Backend)
	err = e.Run(ctx)
	close(p.full) // no handler runs now, and kept packets outlive the engine
	working.Wait()
	stats := e.Stats()
	fmt.Printf("%d hashed, %d shed, %d answered\n", stats.Delivered, stats.Drops[engine.DropShed], stats.Sent)
	return err
}
