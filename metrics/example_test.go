package metrics_test

import (
	"fmt"
	"log"
	"net/http/httptest"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/metrics"
)

func ExampleNewCollector() {
	e, err := engine.Open(engine.Config{Tiles: 2})
	if err != nil {
		log.Fatal(err)
	}
	defer e.Close()
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector(e))
	handler := promhttp.HandlerFor(registry, promhttp.HandlerOpts{})

	page := httptest.NewRecorder()
	handler.ServeHTTP(page, httptest.NewRequest("GET", "/metrics", nil))
	for line := range strings.Lines(page.Body.String()) {
		if strings.HasPrefix(line, "millrace_rx_packets_total") {
			fmt.Print(line)
		}
	}
	// Output:
	// millrace_rx_packets_total{tile="0"} 0
	// millrace_rx_packets_total{tile="1"} 0
}
