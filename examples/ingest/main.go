// Ingest counts the lines in the datagrams of one flow, until it is interrupted.
//
//	go run ./examples/ingest
//	echo hello | socat - udp:127.0.0.1:9000
package main

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"sync/atomic"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/tile"
)

func countLines(lines *atomic.Int64) tile.Handler {
	return func(b *tile.Batch) {
		n, packets := 0, b.Packets()
		for i := range packets {
			n += bytes.Count(packets[i].Payload(), []byte("\n")) // valid until the handler returns
		}
		lines.Add(int64(n)) // once a batch, not once a packet
	}
}

func main() {
	var cfg engine.Config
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

	var lines atomic.Int64
	if _, err := e.AddFlow(engine.FlowConfig{Rule: rule, NewHandler: func(int) tile.Handler { return countLines(&lines) }}); err != nil {
		return err
	}

	log.Printf("taking %v by the %s back end", rule, e.Info().Backend)
	err = e.Run(ctx)
	stats := e.Stats()
	fmt.Printf("%d lines in %d datagrams\n", lines.Load(), stats.Delivered)
	for reason, n := range stats.Drops {
		if n > 0 {
			fmt.Printf("%d dropped: %s\n", n, reason)
		}
	}
	return err
}
