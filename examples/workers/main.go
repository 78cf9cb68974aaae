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
	"sync/atomic"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/tile"
)

const (
	workers   = 4
	batchSize = 64   // the most that a handler gets
	keepLimit = 1024 // at a low rate, a batch is a single packet
)

// A pool's slices go round, from free to full and back, so nothing is allocated.
type pool struct {
	free, full chan []tile.Kept
	done, shed atomic.Int64
}

func newPool() *pool {
	p := &pool{free: make(chan []tile.Kept, keepLimit), full: make(chan []tile.Kept, keepLimit)}
	for range keepLimit {
		p.free <- make([]tile.Kept, 0, batchSize)
	}
	return p
}

// handle runs on a tile, so it must not wait: what the workers have no room for is shed.
func (p *pool) handle(b *tile.Batch) {
	packets := b.Packets()
	var kept []tile.Kept
	select {
	case kept = <-p.free:
		for i := range packets {
			if k, ok := b.Keep(&packets[i]); ok {
				kept = append(kept, k)
			}
		}
		p.full <- kept // it has room for every slice
	default:
	}
	p.shed.Add(int64(len(packets) - len(kept)))
}

func (p *pool) work(f *engine.Flow) {
	var hashes [batchSize][sha256.Size]byte
	var answers [batchSize]engine.Message
	for kept := range p.full {
		for i := range kept {
			hashes[i] = sha256.Sum256(kept[i].Payload())
			answers[i] = engine.Message{Addr: kept[i].Src(), Payload: hashes[i][:]}
		}
		tile.Release(kept...)
		_, _ = f.Send(answers[:len(kept)]...) // the engine counts what it refuses
		p.done.Add(int64(len(kept)))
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
	f, err := e.AddFlow(engine.FlowConfig{Rule: rule, NewHandler: func(int) tile.Handler { return p.handle }})
	if err != nil {
		return err
	}
	var working sync.WaitGroup
	for range workers {
		working.Go(func() { p.work(f) })
	}

	log.Printf("taking %v by the %s back end", rule, e.Info().Backend)
	err = e.Run(ctx)
	close(p.full) // no handler runs now, and kept packets outlive the engine
	working.Wait()
	fmt.Printf("%d hashed, %d shed, %d answered\n", p.done.Load(), p.shed.Load(), e.Stats().Sent)
	return err
}
