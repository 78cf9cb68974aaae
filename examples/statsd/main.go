// Statsd adds up statsd counters, and serves them to Prometheus beside the
// engine's own metrics.
//
//	go run ./examples/statsd
//	echo 'logins:1|c' | socat - udp:127.0.0.1:8125
//	curl -s 127.0.0.1:9102/metrics | grep ^statsd
package main

import (
	"context"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/metrics"
)

func main() {
	var cfg engine.Config
	var rule flow.Rule
	flag.StringVar(&cfg.Interface, "interface", "", "interface to take the traffic from; without one, sockets are used")
	flag.IntVar(&cfg.Tiles, "tiles", 1, "number of tiles")
	flag.TextVar(&rule, "flow", flow.MustParse("udp:127.0.0.1:8125"), "traffic to take")
	address := flag.String("metrics", "127.0.0.1:9102", "address to serve metrics on")
	flag.Parse()
	if err := run(cfg, rule, *address); err != nil {
		log.Fatal(err)
	}
}

func run(cfg engine.Config, rule flow.Rule, address string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	e, err := engine.Open(cfg)
	if err != nil {
		return err
	}
	defer e.Close()
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector(e))
	if _, err := e.AddFlow(engine.FlowConfig{Name: "statsd", Rule: rule, NewHandler: newCounters(registry).newHandler}); err != nil {
		return err
	}

	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), ReadHeaderTimeout: 10 * time.Second}
	defer server.Close()
	go func() { log.Print(server.Serve(listener)) }()

	log.Printf("taking %v by the %s back end; metrics are at http://%v/metrics", rule, e.Info().Backend, listener.Addr())
	return e.Run(ctx)
}
