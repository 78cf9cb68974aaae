package daemon

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/pprof"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"
)

// ListenAddress checks the listener's address, and puts it on loopback if it
// names no host.
func ListenAddress(text string) (string, error) {
	if !strings.Contains(text, ":") {
		text = ":" + text
	}
	host, port, err := net.SplitHostPort(text)
	if err == nil {
		_, err = net.LookupPort("tcp", port)
	}
	if err != nil || port == "" {
		return "", fmt.Errorf("metrics address %q: want [HOST]:PORT, such as :9464 for loopback or 0.0.0.0:9464", strings.TrimPrefix(text, ":"))
	}
	if host == "" {
		host = "127.0.0.1"
	}
	return net.JoinHostPort(host, port), nil
}

func (d *Daemon) serve(address string, profiles bool) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("serving metrics: %w; choose another address with --metrics", err)
	}
	mux := http.NewServeMux()
	// Pooled compressors, of a megabyte each, would be most of the heap.
	scrape := promhttp.HandlerFor(d.gatherer(), promhttp.HandlerOpts{DisableCompression: true})
	mux.Handle("GET /metrics", limitScrapes(scrape, stallTimeout))
	mux.Handle("GET /healthz", probe(d.Engine.Health))
	mux.Handle("GET /readyz", probe(d.readiness))
	if profiles {
		mux.HandleFunc("GET /debug/pprof/", pprof.Index)
		mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	}
	server := &http.Server{
		Handler: mux, ErrorLog: zap.NewStdLog(d.log), MaxHeaderBytes: 16 << 10, ConnState: new(connectionLimit).track,
		ReadHeaderTimeout: 5 * time.Second, ReadTimeout: 10 * time.Second, WriteTimeout: responseTimeout, IdleTimeout: 2 * time.Minute,
	}
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			d.log.Error("the metrics listener failed", zap.Error(err))
		}
	}()
	d.cleanup.Push(server.Close)
	d.log.Info("serving /metrics, /healthz and /readyz", zap.Stringer("address", listener.Addr()))
	return nil
}

func (d *Daemon) readiness() error {
	if !d.ready.Load() {
		return errors.New("the flow rules are not installed")
	}
	return nil
}

func probe(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := check(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	}
}
